"""Shape inference, with dynamic dimensions."""

from circlepass.graph.shapes import indexing, layers, pointwise, recurrent  # noqa: F401 (for rules)
from circlepass.graph.shapes.inference import ShapeError, TensorType, broadcast, infer, normal_axis
from circlepass.graph.shapes.movement import reshape_target
from circlepass.graph.shapes.partial import partial_ints
from circlepass.graph.shapes.propagation import (
    commit_shapes,
    placeholder_shapes,
    refine,
    settle_shapes,
)
from circlepass.graph.shapes.symbols import Symbols, plain_shape

__all__ = [
    "ShapeError",
    "Symbols",
    "TensorType",
    "broadcast",
    "commit_shapes",
    "infer",
    "normal_axis",
    "partial_ints",
    "placeholder_shapes",
    "plain_shape",
    "refine",
    "reshape_target",
    "settle_shapes",
]
