"""Builders and base rules that any family of passes may import."""
