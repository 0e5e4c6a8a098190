"""The stated limits. Input past one of them is refused."""

MAX_OPERATORS = 2_000_000
MAX_RANK = 32
MAX_DIMENSION = (1 << 31) - 1
MAX_NESTING = 64
"""Subgraphs that call subgraphs."""
MAX_FOLDED_BYTES = 256 << 20
"""The largest constant that a pass computes."""
MAX_UNROLLED_OPERATORS = 10_000
"""What one loop may become, with the loops inside it."""
MAX_FLATBUFFER_BYTES = (1 << 31) - 1
"""Past this, weights are stored after the flatbuffer."""
MAX_INPUT_BYTES = 256 << 20
"""The inputs that are generated, or read from an .npz file, for one run of a model."""
MAX_SAMPLES = 100_000
"""It ends a generator that has no end."""
MAX_TENSOR_BYTES = 2 << 30
"""A model that declares a larger computed tensor is not run."""
MAX_RUN_SECONDS = 300
"""For one model to load and run all its trials."""
MAX_RUN_MEMORY = 0.75
"""The interpreter's share of the machine's memory."""
MAX_PLANNED_BYTES = 256 << 20
"""No microcontroller has a larger arena, and the proof of a plan takes several times as much."""
