"""Facts about values, each worked out in one place."""
