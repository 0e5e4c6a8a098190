"""Lowerings: each states that an operator equals a form in other operators."""
