"""Passes on the operators that quantize and dequantize, and forms that quantize well."""
