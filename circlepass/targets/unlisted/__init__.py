"""Runtimes that `--target` does not offer."""
