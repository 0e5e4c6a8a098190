"""These modules judge requantized results against a float reference."""
