"""Android's GPU delegate, which most apps and MediaPipe's tasks use.

It leaves to the CPU what its parser does not know. It takes all the rest, and then fails to start
if a backend cannot compile it. tests/targets/test_android.py checks these tables against the OpenGL
backend of MediaPipe 0.10.14. No test runs OpenCL, for which only the parser's faults are listed.
"""

from __future__ import annotations

from circlepass.ir.constants import is_stored, is_unpacked, reads_only_constants
from circlepass.ir.dtypes import DYNAMIC
from circlepass.ir.node import Node
from circlepass.ir.value import Value
from circlepass.ir.wiring import Wiring
from circlepass.ops import COMPARISONS, ELEMENTWISE, PADS, names
from circlepass.ops.versions import operator_version
from circlepass.targets.gpu import accelerator as gpu
from circlepass.targets.gpu.delegate import (
    Delegate,
    Kernels,
    aligned,
    is_by_channel,
    layout,
    will_fold,
)
from circlepass.targets.tables import Faults, Types

TYPES = Types("""
ABS ADD ADD_N AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION CONV_2D COS DEPTHWISE_CONV_2D
    DEPTH_TO_SPACE DEQUANTIZE DIV ELU EQUAL EXP FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER
    GELU GREATER GREATER_EQUAL HARD_SWISH LEAKY_RELU LESS LESS_EQUAL LOG LOGISTIC MAXIMUM
    MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2 POW PRELU QUANTIZE
    REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU RELU6 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR
    RESIZE_NEAREST_NEIGHBOR RSQRT SELECT SELECT_V2 SIGN SIN SLICE SOFTMAX SPACE_TO_DEPTH SPLIT
    SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUB SUM TANH TILE TRANSPOSE TRANSPOSE_CONV
    UNPACK: float32 float16 int8 uint8
CUMSUM: float32 float16
CAST DENSIFY LSTM ONE_HOT CUSTOM:Convolution2DTransposeBias CUSTOM:Landmarks2TransformMatrix
    CUSTOM:MaxPoolingWithArgmax2D CUSTOM:MaxUnpooling2D CUSTOM:Resampler CUSTOM:TransformLandmarks
    CUSTOM:TransformTensorBilinear: *
""")

LIMITS = Faults("""
*: rank>4|out:rank>4 -> above rank 4
ADD_N: inputs>2 -> of more than two
CAST: !float32|!out:int32 !float32|!out:bool !int32|!out:float32 !bool|!out:float32 -> between these
    types
GATHER: !1:rank=1|!1:int32 -> with other indices than int32 of rank 1
MIRROR_PAD PAD PADV2 SLICE STRIDED_SLICE: 0:rank<3 -> below rank 3
MIRROR_PAD: mode -> in the symmetric mode
SOFTMAX: !beta=1 -> with a beta
STRIDED_SLICE: ellipsis_mask|new_axis_mask|shrink_axis_mask -> where it changes the rank
""")

ADJOINTS = Faults("""
BATCH_MATMUL: adj_x|adj_y -> with adj_x or adj_y, which Android ignores
""")

_PARSER_FAILURES = Faults("""
GATHER: float16 -> on float16
SELECT SELECT_V2: !computed:0 -> with a constant condition
""")

MISCOMPILES = Faults()

OPENGL_FAILURES = Faults("""
CAST CUMSUM EQUAL GATHER GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL ONE_HOT REDUCE_MAX
    REDUCE_MIN REDUCE_PROD SELECT SELECT_V2 SIGN SUM TRANSPOSE: has:0 -> in any form
SPLIT SPLIT_V: num_splits>1 -> in any form
UNPACK: num>1 -> in any form
CONCATENATION: inputs=1 -> of one tensor
MIRROR_PAD PAD PADV2: 0:rank=3 -> at rank 3
""")

OPENGL_MISCOMPILES = Faults("""
LEAKY_RELU: alpha<0|alpha>1 -> with a slope outside 0 to 1
POW: has:0 -> of a negative number
""")

_NEWEST = {
    **dict.fromkeys(names("CUMSUM GATHER PRELU RESHAPE SELECT SELECT_V2"), 1),
    **dict.fromkeys(names("ABS ADD CONCATENATION DIV MAXIMUM MINIMUM RSQRT SLICE SUB") | PADS, 2),
    "MUL": 3,
    "TRANSPOSE_CONV": 3,
    "CONV_2D": 6,
    "DEPTHWISE_CONV_2D": 6,
    "FULLY_CONNECTED": 9,
}
_SIZED = PADS | names(
    "MEAN REDUCE_MAX REDUCE_MIN REDUCE_PROD RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SUM "
    "TILE TRANSPOSE"
)
_LAYERS = names("BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV")
_PLAIN_PAIRS = names("DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW SQUARED_DIFFERENCE SUB")
"""OpenGL has one kernel for these, which broadcasts less than those of ADD and MUL do."""
_PAIRS = _PLAIN_PAIRS | names("ADD ADD_N MUL")


def _is_constant(value: Value, wiring: Wiring) -> bool:
    return is_unpacked(value) or is_stored(value) or will_fold(value, wiring)


def _computed(node: Node, wiring: Wiring) -> list[Value]:
    return [value for value in node.inputs if value and not _is_constant(value, wiring)]


def _axes(value: Value) -> tuple[int, ...]:
    """Its layout at the size that a file declares for a dynamic axis."""
    return tuple(1 if size == DYNAMIC else size for size in layout(value))


@LIMITS.add(_NEWEST, "in a version this new")
def _is_too_new(node: Node, _: Wiring) -> bool:
    return (node.version or operator_version(node)) > _NEWEST[node.op]


@LIMITS.add(["*"], "on constants alone")
def _has_only_constants(node: Node, _: Wiring) -> bool:
    return reads_only_constants(node) and node.op not in ("DENSIFY", "DEQUANTIZE")


@LIMITS.add(_SIZED, "with computed sizes")
def _has_computed_sizes(node: Node, wiring: Wiring) -> bool:
    return not all(_is_constant(value, wiring) for value in node.inputs[1:] if value)


@LIMITS.add(COMPARISONS, "without one CAST or SELECT that makes floats of it")
def _keeps_flags(node: Node, wiring: Wiring) -> bool:
    readers = wiring.readers(wiring.result(node))
    is_taken = [
        n.op in ("CAST", "SELECT", "SELECT_V2") and n.output.dtype.is_float for n in readers
    ]
    return is_taken != [True]


@LIMITS.add(["SELECT", "SELECT_V2"], "with branches that broadcast")
def _broadcasts_branches(node: Node, _: Wiring) -> bool:
    return any(each.shape not in ((), (1,), node.output.shape) for each in node.inputs[1:])


@LIMITS.add(["MUL"], "that broadcasts both operands")
def _broadcasts_both(node: Node, _: Wiring) -> bool:
    x, y = node.inputs
    return x.rank == y.rank and node.output.shape not in (x.shape, y.shape)


@LIMITS.add(["DEPTHWISE_CONV_2D"], "that multiplies several channels")
def _multiplies_channels(node: Node, _: Wiring) -> bool:
    channels, multiplier = layout(node.input(0))[3], node.option("depth_multiplier")
    return channels * multiplier != layout(node.output)[3] or 1 not in (channels, multiplier)


@_PARSER_FAILURES.add(["GATHER"], "from a constant table")
def _gathers_constants(node: Node, _: Wiring) -> bool:
    return is_stored(node.input(0))


@_PARSER_FAILURES.add(["*"], "with a computed scalar")
def _has_a_scalar(node: Node, wiring: Wiring) -> bool:
    scalars = [each for each in node.inputs if each.rank == 0]
    return not all(_is_constant(each, wiring) for each in scalars if each)


@_PARSER_FAILURES.add(_PLAIN_PAIRS | {"BATCH_MATMUL"}, "on one tensor twice")
def _reads_twice(node: Node, _: Wiring) -> bool:
    return node.input(0) is node.input(1)


@_PARSER_FAILURES.add(["FULLY_CONNECTED"], "on an input that it has to flatten")
def _flattens(node: Node, wiring: Wiring) -> bool:
    return (
        _is_constant(node.input(1), wiring) and _axes(node.input(0))[3] != aligned(node.input(1))[3]
    )


@_PARSER_FAILURES.add(["BATCH_MATMUL"], "with a constant other than a matrix on the right")
def _has_other_constant(node: Node, _: Wiring) -> bool:
    return is_stored(node.input(0)) or (is_stored(node.input(1)) and node.input(1).rank != 2)


@_PARSER_FAILURES.add(["PRELU"], "without a constant slope for each channel or element")
def _has_other_slopes(node: Node, wiring: Wiring) -> bool:
    slope, (_, height, width, channels) = node.input(1), _axes(node.input(0))
    fits = aligned(slope) in ((1, 1, 1, channels), (1, height, width, channels))
    return not (fits and _is_constant(slope, wiring))


@_PARSER_FAILURES.add(_PAIRS, "with a constant that has a batch")
def _has_batched_constant(node: Node, _: Wiring) -> bool:
    return any(is_stored(each) and aligned(each)[0] != 1 for each in node.inputs)


_PARSER_FAILURES.add(["STRIDED_SLICE"], "backwards, or with bounds beyond an axis")(gpu.overshoots)
MISCOMPILES.add(gpu.POOLS, "right after padding, which it wrongly merges")(gpu.absorbs_padding)
MISCOMPILES.add(["TRANSPOSE_CONV"], "with SAME padding at these sizes")(gpu.guesses_padding)
MISCOMPILES.add(_LAYERS | gpu.POOLS, "on a graph output, which it fuses away")(gpu.swallows_output)


@OPENGL_FAILURES.add(["*"], "on a batch, which is the first axis at any rank")
def _has_a_batch(node: Node, wiring: Wiring) -> bool:
    computed = _computed(node, wiring)
    return bool(computed) and any(_axes(each)[0] != 1 for each in (*computed, *node.outputs))


@OPENGL_FAILURES.add(_LAYERS, "with computed weights")
def _has_computed_weights(node: Node, wiring: Wiring) -> bool:
    return not _is_constant(node.input(1), wiring)


@OPENGL_FAILURES.add(["CONV_2D"], "in groups")
def _is_grouped(node: Node, _: Wiring) -> bool:
    given, taken, made = (layout(each)[3] for each in (*node.inputs[:2], node.output))
    return given not in (taken, DYNAMIC) and (taken, made) != (1, given)


@OPENGL_FAILURES.add(["MEAN"], "except over height and width")
def _averages_other_axes(node: Node, _: Wiring) -> bool:
    axes = node.input(1).ints
    return axes is not None and (node.input(0).rank != 4 or {a % 4 for a in axes} != {1, 2})


@OPENGL_FAILURES.add(["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"], "that shrinks")
def _shrinks(node: Node, _: Wiring) -> bool:
    sizes = zip(_axes(node.input(0)), _axes(node.output), strict=False)
    return any(given > made for given, made in sizes)


@OPENGL_FAILURES.add(["CONCATENATION", "PACK"], "with a constant")
def _joins_a_constant(node: Node, _: Wiring) -> bool:
    """Zeros beside one other tensor are accepted, since they become padding."""
    constants = [each for each in node.inputs if is_stored(each)]
    return bool(constants) and not (len(node.inputs) == 2 and constants[0].scalar == 0)


@OPENGL_FAILURES.add(_PAIRS, "with this broadcast")
def _broadcasts_otherwise(node: Node, wiring: Wiring) -> bool:
    computed, whole = _computed(node, wiring), _axes(node.output)
    if len(computed) != 2:
        constant = next((each for each in node.inputs if each not in computed), None)
        return node.op in _PLAIN_PAIRS and constant is not None and not is_by_channel(constant)
    x, y = map(_axes, computed)
    if node.op not in _PLAIN_PAIRS and x[1] <= y[1] and x[2] <= y[2] and x[3] == y[3]:
        x, y = y, x
    return x != whole or (node.op != "MUL" and y not in (x, (x[0], 1, 1, x[3])))


@OPENGL_MISCOMPILES.add(_PAIRS, "with a constant of this shape")
def _misreads_constant(node: Node, wiring: Wiring) -> bool:
    """The kernels go over the computed operand, and MUL repeats no constant along just one side."""
    computed = _computed(node, wiring)
    if len(computed) != 1 or len(node.inputs) != 2:
        return False
    [constant], whole = (each for each in node.inputs if each not in computed), _axes(node.output)
    is_partial = not is_by_channel(constant) and aligned(constant)[1:3] != whole[1:3]
    return _axes(computed[0]) != whole or (node.op == "MUL" and is_partial)


@OPENGL_MISCOMPILES.add(_PLAIN_PAIRS, "that broadcasts, on a result that nothing else reads")
def _merges_a_broadcast(node: Node, wiring: Wiring) -> bool:
    """It merges the operand's kernel into this one, which then reads that kernel's input."""
    x, y = node.inputs
    if len(_computed(node, wiring)) != 2 or _axes(x) == _axes(y):
        return False
    merged = [v.producer for v in (x, y) if v.producer and len(wiring.readers(v)) == 1]
    sources = [v for each in merged for v in {*_computed(wiring.wired(each), wiring)}]
    return bool(merged) and len({*sources, x, y}) == len(sources) + 2


@OPENGL_MISCOMPILES.add(["PADV2"], "with another number than 0")
def _fills(node: Node, _: Wiring) -> bool:
    return node.input(2).scalar != 0


@OPENGL_MISCOMPILES.add(["PAD", "PADV2"], "after channels that do not come in fours")
def _shows_spare_channels(node: Node, _: Wiring) -> bool:
    """Kernels compute on four channels at once, and the spare ones need not stay 0."""
    given, made = _axes(node.input(0))[3], _axes(node.output)[3]
    return given % 4 != 0 and made > given and not node.input(0).is_input


@OPENGL_MISCOMPILES.add(ELEMENTWISE | _PAIRS, "on a graph output, which it fuses away")
def _merges_an_output(node: Node, wiring: Wiring) -> bool:
    return any(wiring.is_output(each) and len(wiring.readers(each)) == 1 for each in node.inputs)


_NAME = "Android's GPU delegate"
_EVERYWHERE = Kernels(_NAME, MISCOMPILES, ADJOINTS.joined(_PARSER_FAILURES))
OPENGL = Kernels(
    f"{_NAME} on OpenGL",
    MISCOMPILES.joined(OPENGL_MISCOMPILES),
    _EVERYWHERE.failures.joined(OPENGL_FAILURES),
    is_fallback=True,
)
ANDROID = Delegate(
    _NAME, TYPES, limits=LIMITS, backends=(_EVERYWHERE, OPENGL), binds_read_outputs_last=True
)
