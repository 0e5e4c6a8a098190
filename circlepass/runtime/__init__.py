"""Interpreters in a child process: inputs, parity and timing. No rule is imported here."""
