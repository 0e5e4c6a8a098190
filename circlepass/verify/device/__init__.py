"""These modules run a result in the runtime that it is shipped to."""
