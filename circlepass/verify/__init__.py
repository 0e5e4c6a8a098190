"""Decides whether two models compute the same. It never learns how a rule works."""
