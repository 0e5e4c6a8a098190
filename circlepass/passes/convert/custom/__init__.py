"""Passes that turn TensorFlow operators, left in a file as custom ones, into builtins."""
