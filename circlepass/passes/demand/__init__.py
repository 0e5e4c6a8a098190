"""Computes only what the outputs need."""
