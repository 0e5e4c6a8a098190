"""Lowers WHILE and IF to straight-line code."""
