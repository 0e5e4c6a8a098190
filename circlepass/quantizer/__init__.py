"""Quantizes a float model to a budget. `job.py` leads through the steps."""
