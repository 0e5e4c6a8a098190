"""Expands STABLEHLO_COMPOSITE operators, and wraps known patterns in them."""
