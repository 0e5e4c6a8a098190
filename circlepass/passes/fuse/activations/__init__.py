"""Activation functions: fused from their chains, or spelt out for runtimes that lack them."""
