"""These modules measure how far apart two results are, and how much of that is rounding."""
