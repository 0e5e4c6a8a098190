"""Passes that remove what is repeated or has no effect."""
