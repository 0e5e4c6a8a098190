"""Finds things in a graph: by structure, as polynomials, and by the function that they compute."""
