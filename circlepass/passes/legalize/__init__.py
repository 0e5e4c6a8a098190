"""Lowerings, which replace an operator that the target lacks, miscomputes or runs slowly."""
