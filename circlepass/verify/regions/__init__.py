"""These modules judge one rewrite alone, in its own region."""
