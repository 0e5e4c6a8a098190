"""Passes that turn Flex operators, which only TensorFlow runs, into builtins."""
