"""What is true of each operator, in every format and runtime."""

from circlepass.ops.builder import Builder, Operand
from circlepass.ops.conditions import Condition, rows
from circlepass.ops.entry import (
    axis_sources,
    data,
    data_inputs,
    data_position,
    entry_of,
    having,
    indexing_map,
    names,
    of_kind,
    passed_axes,
    worked_axes,
)
from circlepass.ops.evaluation import CLAMPS, compute, evaluate
from circlepass.ops.indexing_map import Axes, AxisCut, Direct, Regrouped, Sliding, Upsampled
from circlepass.ops.partial import FIRST_SYMBOL, MAX_ELEMENTS, Partial, Tracer, partial_ints
from circlepass.ops.propagation import (
    commit_shapes,
    completed,
    inferred_shapes,
    placeholder_shapes,
    refine,
    settle_shapes,
)
from circlepass.ops.shapes import Loop, ShapeError, broadcast, infer, loops_of, padded, product
from circlepass.ops.table import elementwise, layers, making, movement, recurrent, reductions
from circlepass.ops.table.elementwise import ERF, ERFC, GELU_BEND, GELU_SLOPE
from circlepass.ops.table.layers import SHUFFLED_FLOAT, is_uneven_fft, margins, windows_of
from circlepass.ops.table.movement import pad_widths, reshape_target
from circlepass.ops.table.reductions import reduced_count
from circlepass.ops.table.slicing import axis_cuts
from circlepass.ops.versions import (
    first_runtime,
    has_unknown_version,
    is_overstated,
    newest_runtime,
    oldest_runtime,
    operator_version,
    operators_after,
    understated_versions,
)
from circlepass.ops.windows import Margin, Window

BINARY = of_kind(elementwise.Binary)
CIRCLE_ONLY = having("is_circle_only")
CLAMPING = having("clamps")
COMMUTATIVE = having("is_commutative")
COMPARISONS = of_kind(elementwise.Comparison)
CONVOLUTIONS = of_kind(layers.Convolution2D)
ELEMENTWISE = having("function")
EVALUABLE = having("evaluate")
LAYERS = of_kind(layers.Layer)
MEASURES = of_kind(making.Measure)
MOVEMENT = having("is_movement")
PADS = of_kind(movement.Padded)
PRODUCTS = of_kind(layers.BatchMatmul, layers.FullyConnected)
RANDOM = of_kind(making.Random)
RECURRENT = of_kind(recurrent.Recurrent)
REDUCTIONS = of_kind(reductions.Reduction)
RESIZES = of_kind(layers.Resize)
SELECTS = of_kind(elementwise.Select, elementwise.SelectRows)
UNARY = of_kind(elementwise.Unary)
VIEWS = of_kind(movement.View)
