"""Elementwise arithmetic: identities, chains of constants, and roots."""
