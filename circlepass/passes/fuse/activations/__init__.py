"""Activation functions, fused from their chains."""
