"""Passes that replace a chain with one operator, or with a shorter chain."""
