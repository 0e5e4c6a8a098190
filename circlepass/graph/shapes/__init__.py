"""Shape inference, with dynamic dimensions."""

from circlepass.graph.shapes import layers, movement, pointwise  # noqa: F401 (they add the rules)
from circlepass.graph.shapes.inference import ShapeError, TensorType, broadcast, infer, normal_axis
from circlepass.graph.shapes.partial import partial_ints
from circlepass.graph.shapes.propagation import (
    commit_shapes,
    placeholder_shapes,
    refine,
    settle_shapes,
)

__all__ = [
    "ShapeError",
    "TensorType",
    "broadcast",
    "commit_shapes",
    "infer",
    "normal_axis",
    "partial_ints",
    "placeholder_shapes",
    "refine",
    "settle_shapes",
]
