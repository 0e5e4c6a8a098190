"""Passes that spell an operator in plainer ones, or in the form that some hardware wants."""
