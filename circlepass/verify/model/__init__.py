"""These modules compare two whole models."""
