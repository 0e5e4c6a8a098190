"""Samsung ONE's runtime for .circle files."""
