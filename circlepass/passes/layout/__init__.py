"""Passes that remove, merge and move the operators that only rearrange elements."""
