"""Operators evaluated in numpy, as the runtime evaluates them."""

from circlepass.ops.evaluate import arithmetic, layers, movement, storage  # noqa: F401 (kernels)
from circlepass.ops.evaluate.kernels import KERNELS, evaluate

EVALUABLE = frozenset(KERNELS)

__all__ = ["EVALUABLE", "evaluate"]
