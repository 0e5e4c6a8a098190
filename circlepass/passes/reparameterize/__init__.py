"""Linear work is done where the tensor is small, and in as few layers as is fastest."""
