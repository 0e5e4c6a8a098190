"""Passes that drop work that no output needs, where that saves time on the target."""
