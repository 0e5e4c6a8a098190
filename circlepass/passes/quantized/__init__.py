"""Passes on quantized tensors, and on the operators that quantize and dequantize."""
