"""Masked softmax, and the matrix products around it."""
