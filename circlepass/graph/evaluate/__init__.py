"""Operators evaluated in numpy, as the runtime evaluates them."""

from circlepass.graph.evaluate import arithmetic, layers, movement, storage  # noqa: F401 (kernels)
from circlepass.graph.evaluate.kernels import KERNELS, evaluate

EVALUABLE = frozenset(KERNELS)

__all__ = ["EVALUABLE", "evaluate"]
