"""Passes that spell an operator in plainer ones."""
