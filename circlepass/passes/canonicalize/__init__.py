"""Passes that bring a graph into its plainest form, and compute what is constant."""
