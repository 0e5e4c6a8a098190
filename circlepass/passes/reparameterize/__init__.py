"""Passes that move linear layers to where tensors are small, and merge or split them."""
