"""Shape inference, with dynamic dimensions."""

from circlepass.ops.shapes import indexing, layers, pointwise, recurrent  # noqa: F401 (for rules)
from circlepass.ops.shapes.inference import ShapeError, TensorType, broadcast, infer, normal_axis
from circlepass.ops.shapes.movement import reshape_target
from circlepass.ops.shapes.partial import partial_ints
from circlepass.ops.shapes.propagation import (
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
    "reshape_target",
    "settle_shapes",
]
