"""The stated limits. Input past one of them is refused."""

MAX_OPERATORS = 2_000_000
MAX_RANK = 32
MAX_NESTING = 64
"""Subgraphs that call subgraphs."""
MAX_FOLDED_BYTES = 256 << 20
"""The largest constant that a pass computes."""
MAX_FLATBUFFER_BYTES = (1 << 31) - 1
"""Past this, weights are stored after the flatbuffer."""
