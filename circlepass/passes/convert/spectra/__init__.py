"""Passes that compute complex tensors and Fourier transforms with real operators."""
