"""Passes that put one operator, or a shorter form, in the place of a chain."""
