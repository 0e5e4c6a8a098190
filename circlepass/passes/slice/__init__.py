"""Work that no output needs. Each pass applies only where the target expects to save time."""
