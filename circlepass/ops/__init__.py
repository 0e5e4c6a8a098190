"""What is true of each operator, in every format and runtime."""

from circlepass.ops.builder import Builder, Operand
from circlepass.ops.conditions import Condition, data, rows
from circlepass.ops.elementwise import ELEMENTWISE, GELU_BEND, GELU_SLOPE, compute
from circlepass.ops.evaluate import EVALUABLE, evaluate
from circlepass.ops.evaluate.storage import dequantized, stored_elements
from circlepass.ops.kinds import (
    BINARY,
    CIRCLE_ONLY,
    CLAMPS,
    COMMUTATIVE,
    COMPARISONS,
    ERF,
    ERFC,
    MOVEMENT,
    REDUCTIONS,
    SHUFFLED_FLOAT,
    UNARY,
    VIEWS,
    data_position,
    names,
)
from circlepass.ops.shapes import (
    ShapeError,
    commit_shapes,
    infer,
    partial_ints,
    placeholder_shapes,
    refine,
    reshape_target,
    settle_shapes,
)
from circlepass.ops.shapes.inference import broadcast, product
from circlepass.ops.shapes.partial import Partial, Tracer
from circlepass.ops.shapes.propagation import completed, inferred_shapes
from circlepass.ops.versions import (
    first_runtime,
    oldest_runtime,
    operator_version,
    understated_versions,
)

__all__ = [
    "BINARY",
    "CIRCLE_ONLY",
    "CLAMPS",
    "COMMUTATIVE",
    "COMPARISONS",
    "ELEMENTWISE",
    "ERF",
    "ERFC",
    "EVALUABLE",
    "GELU_BEND",
    "GELU_SLOPE",
    "MOVEMENT",
    "REDUCTIONS",
    "SHUFFLED_FLOAT",
    "UNARY",
    "VIEWS",
    "Builder",
    "Condition",
    "Operand",
    "Partial",
    "ShapeError",
    "Tracer",
    "broadcast",
    "commit_shapes",
    "completed",
    "compute",
    "data",
    "data_position",
    "dequantized",
    "evaluate",
    "first_runtime",
    "infer",
    "inferred_shapes",
    "names",
    "oldest_runtime",
    "operator_version",
    "partial_ints",
    "placeholder_shapes",
    "product",
    "refine",
    "reshape_target",
    "rows",
    "settle_shapes",
    "stored_elements",
    "understated_versions",
]
