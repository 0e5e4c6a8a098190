"""Passes that simplify a graph, and compute what is constant."""
