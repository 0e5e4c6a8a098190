"""Convolutions and fully connected layers take in the operators around them."""
