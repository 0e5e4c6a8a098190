"""Removes, merges and moves the operators that only rearrange elements."""
