"""Functions of quantized tensors, and floats between integer operators."""
