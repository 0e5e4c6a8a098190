"""Passes on the operators that quantize and dequantize."""
