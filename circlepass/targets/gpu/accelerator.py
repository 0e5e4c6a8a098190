"""What LiteRT's GPU accelerator leaves to the CPU, and what it takes and gets wrong.

tests/targets/test_secondary_targets.py checks all this against the accelerator.
"""

from __future__ import annotations

import numpy as np

from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.mediapipe import UNPOOL, Pooling
from circlepass.ir.constants import is_stored, is_unpacked, packed_form, reads_only_constants
from circlepass.ir.dtypes import DYNAMIC, Array, DType
from circlepass.ir.node import Node
from circlepass.ir.value import Value
from circlepass.ir.wiring import Wiring
from circlepass.ops import (
    BINARY,
    COMMUTATIVE,
    COMPARISONS,
    ELEMENTWISE,
    REDUCTIONS,
    axis_cuts,
    data,
    names,
)
from circlepass.targets.gpu.delegate import (
    Delegate,
    Kernels,
    aligned,
    is_by_channel,
    layout,
    will_fold,
)
from circlepass.targets.tables import Faults, Types
from circlepass.targets.target import Target

KERNELS = """
ADD_N AVERAGE_POOL_2D BATCH_MATMUL CEIL CONV_2D CUMSUM DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
    ELU EXP FLOOR FULLY_CONNECTED GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC MAX_POOL_2D MEAN
    MIRROR_PAD POW PRELU QUANTIZE RELU RELU6 RELU_N1_TO_1 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR
    ROUND RSQRT SOFTMAX SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE TANH TOPK_V2
    TRANSPOSE_CONV UNPACK: float32 float16 int8 uint8
ABS ADD ATAN2 COS DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL NEG PADV2 REDUCE_MAX REDUCE_MIN
    REDUCE_PROD SIGN SIN STRIDED_SLICE SUB SUM TILE: float32 float16 int8 uint8 int16 int32
ARG_MAX CAST CONCATENATION DYNAMIC_UPDATE_SLICE EMBEDDING_LOOKUP EQUAL GATHER GREATER GREATER_EQUAL
    LESS LESS_EQUAL LOGICAL_AND LOGICAL_NOT LOGICAL_OR NOT_EQUAL ONE_HOT PACK PAD REDUCE_ALL
    REDUCE_ANY RESHAPE REVERSE_V2 SELECT SELECT_V2 SLICE TRANSPOSE:
    float32 float16 int8 uint8 int16 int32 bool
LSTM CUSTOM:Convolution2DTransposeBias CUSTOM:MaxPoolingWithArgmax2D
    CUSTOM:MaxUnpooling2D CUSTOM:Resampler: *
"""
TYPES = Types(f"{KERNELS}STABLEHLO_COMPOSITE: *")

LIMITS = Faults("""
*: rank>4|out:rank>4 -> above rank 4
*: 1:int64|out:int64|out:float64 -> with 64-bit numbers
*: complex64|out:complex64 -> on complex numbers
DEQUANTIZE: float16 computed:0 -> on computed float16
EMBEDDING_LOOKUP: !1:float32 !1:int8 !1:uint8 !1:int4 !1:int2 -> in a table of this type
FULLY_CONNECTED: uint8 -> on uint8
GATHER: !1:rank=1 -> with indices of another rank than 1
MIRROR_PAD PAD PADV2: 0:rank<3 -> below rank 3
MIRROR_PAD: mode -> in the symmetric mode
MEAN MIRROR_PAD PAD PADV2 REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RESHAPE
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE STRIDED_SLICE SUM TILE TRANSPOSE:
    computed:1 -> with computed sizes
SLICE STRIDED_SLICE: computed:2 -> with computed sizes
SELECT: int8 -> on int8
SOFTMAX: !beta=1 -> with a beta
STRIDED_SLICE: ellipsis_mask|new_axis_mask|shrink_axis_mask -> where it changes the rank
TRANSPOSE: 0:rank<2 -> below rank 2
TRANSPOSE_CONV: fused_activation_function -> with a fused activation
""")

MISCOMPILES = Faults("""
ARG_MAX: bool -> on bool
CAST: quantized !out:bool !out:int8 !out:uint8 -> on quantized numbers
CAST: !quantized out:int8|out:uint8 -> to 8 bits
CUMSUM: exclusive|reverse -> that is exclusive or reversed
EMBEDDING_LOOKUP: 1:rank>2 -> in a table above rank 2
EMBEDDING_LOOKUP: 1:int8 !per_channel !blockwise -> in a table with one scale
FLOOR_DIV: int8 -> on int8
BATCH_MATMUL: hybrid -> with quantized weights
FULLY_CONNECTED: hybrid 0:rank>2 !keep_num_dims -> with quantized weights, where it drops axes
FULLY_CONNECTED: sparse -> with sparse weights, which it reads as dense ones
PAD PADV2: int32 -> on int32
RESHAPE: out:rank=0 -> to a scalar
SOFTMAX: 0:rank=1 -> at rank 1
LEAKY_RELU: alpha<0|alpha>1 -> with a slope outside 0 to 1
""")

FLOAT16_MISCOMPILES = Faults()
"""These occur where it computes in float16, as it does on phones."""

_SMALL = 1024
_FLOAT16 = np.finfo(np.float16)
_PAIRWISE = BINARY | COMPARISONS
_SELECTS = names("SELECT SELECT_V2")
_LAYERS = names("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV")
POOLS = names("AVERAGE_POOL_2D MAX_POOL_2D")
_MERGED = ELEMENTWISE | BINARY | names("ADD_N PRELU")
"""These become part of the kernel before them."""
_LONGEST_CHAIN = 8
_NORM_STEPS = ("RSQRT", "ADD", "MEAN", "SQUARE MUL", "SUB", "MEAN")
"""A LayerNorm that becomes one kernel, from its last MUL upwards."""


@MISCOMPILES.add(["*"], "with sparse float16 weights, whose DENSIFY never runs")
def _reads_sparse_halves(node: Node, _: Wiring) -> bool:
    """XNNPACK takes that DENSIFY for weights to unpack, and then writes them for no one else."""
    unpacked = (packed_form(each) for each in node.inputs if each.made_by("DEQUANTIZE"))
    return any(each.sparsity and each.dtype is DType.FLOAT16 for each in unpacked)


@MISCOMPILES.add([UNPOOL], "with SAME padding at these sizes")
def _pads_an_unpooling(node: Node, _: Wiring) -> bool:
    """It works the padding out from the size of the input, and not from that of the result."""
    try:
        axes = zip(Pooling.of(node)[:2], node.input(0).dims[1:3], strict=False)
    except MatchFailure:
        return False
    return any(sum(axis.margin(size)) for axis, size in axes)


@LIMITS.add(["*"], "on constants alone")
def _has_only_constants(node: Node, _: Wiring) -> bool:
    if not reads_only_constants(node):
        return False
    is_folded = node.op in BINARY and node.input(0).rank == node.input(1).rank
    return not is_folded and node.op not in ("DEQUANTIZE", "PAD", "PADV2")


@LIMITS.add(_PAIRWISE, "on a computed scalar")
def _reads_a_scalar(node: Node, _: Wiring) -> bool:
    """A scalar is accepted only among other scalars."""
    is_broadcast = node.output.rank != 0
    return is_broadcast and any(value.rank == 0 and not is_stored(value) for value in node.inputs)


@LIMITS.add(_PAIRWISE - {"ADD", "MUL"}, "on one tensor twice")
@MISCOMPILES.add(_SELECTS | {"BATCH_MATMUL", "FULLY_CONNECTED"}, "on one tensor twice")
def _reads_twice(node: Node, _: Wiring) -> bool:
    computed = [value for value in node.inputs if value and not is_stored(value)]
    return len(set(computed)) < len(computed)


@LIMITS.add(["EMBEDDING_LOOKUP", "GATHER"], "in a table behind a DEQUANTIZE")
def _gathers_halves(node: Node, _: Wiring) -> bool:
    table = node.input(0 if node.op == "GATHER" else 1)
    return table.is_const and table.producer is not None


@LIMITS.add(["STRIDED_SLICE"], "backwards, or with bounds beyond an axis")
def overshoots(node: Node, _: Wiring) -> bool:
    shape = node.input(0).static_shape
    cuts = [(each.cut, shape[each.axis or 0]) for each in axis_cuts(node) or ()] if shape else []
    return any(
        (cut.step or 1) < 0 or max(abs(cut.start or 0), abs(cut.stop or 0)) > size
        for cut, size in cuts
        if cut
    )


@LIMITS.add(["BATCH_MATMUL"], "with a constant on the left, or batches that broadcast")
def _is_uneven_product(node: Node, _: Wiring) -> bool:
    left, right = node.input(0), node.input(1)
    is_layer = is_stored(right) and right.rank == 2
    return is_stored(left) or (not is_layer and aligned(left)[:2] != aligned(right)[:2])


@LIMITS.add(["PRELU"], "without a constant slope for each channel")
def _has_other_slopes(node: Node, _: Wiring) -> bool:
    x, slope = node.input(0), node.input(1)
    if is_by_channel(slope):
        return not is_stored(slope) or slope.size != layout(x)[3]
    return not is_stored(slope) or slope.rank == 2 or aligned(slope) != (1, *layout(x)[1:])


@LIMITS.add(_SELECTS, "with branches that broadcast")
def _broadcasts_branches(node: Node, _: Wiring) -> bool:
    return any(each.shape not in ((), (1,), node.output.shape) for each in node.inputs[1:])


@MISCOMPILES.add(["PRELU"], "with a slope for each element, on a batch")
def _has_slopes_for_batch(node: Node, _: Wiring) -> bool:
    return not is_by_channel(node.input(1)) and layout(node.input(0))[0] != 1


@MISCOMPILES.add(_PAIRWISE | {"ADD_N"}, "with a constant of this shape")
def _misplaces_constant(node: Node, wiring: Wiring) -> bool:
    """The constant is laid out as broadcasting has it, and the other operand is not."""
    x, constant = sorted((node.input(0), node.input(1)), key=is_unpacked)
    if not (is_unpacked(constant) and x.shape and node.output.shape):
        return False
    if is_unpacked(x) or will_fold(x, wiring):  # Else neither operand could be folded first.
        return False
    if not constant.dtype.is_float and not constant.quantization and constant.size != 1:
        is_swapped = constant is node.inputs[0] and node.op not in COMMUTATIVE
        return is_swapped or constant.rank != x.rank
    rank, batch = len(node.output.shape), node.output.shape[0]
    if rank < 4 and aligned(constant)[-rank] != 1:
        return True
    return x.shape[0] != batch or (x.rank != rank and batch != 1)


@MISCOMPILES.add(BINARY, "on computed integers of two ranks")
def _mixes_ranks(node: Node, _: Wiring) -> bool:
    ranks = {each.rank for each in node.inputs if each.is_quantized and not is_unpacked(each)}
    return len(ranks) > 1


@MISCOMPILES.add(["RESHAPE"], "of a dequantized constant that has a batch")
def _reshapes_constant(node: Node, _: Wiring) -> bool:
    """The accelerator then fails to start."""
    x = node.input(0)
    return is_unpacked(x) and not is_stored(x) and layout(x) != aligned(x)


@MISCOMPILES.add(["CONV_2D"], "with a quantized 1x1 kernel, whose stride it ignores")
def _ignores_stride(node: Node, _: Wiring) -> bool:
    kernel, strides = node.input(1), [node.option(f"stride_{axis}") for axis in "hw"]
    skips = any(
        step > 1 and n != 1 for step, n in zip(strides, node.input(0).dims[1:], strict=False)
    )
    return kernel.is_quantized and kernel.dims[1:3] == (1, 1) and skips


@MISCOMPILES.add(["CONV_2D"], "in groups, with a quantized 1x1 kernel")
def _ignores_groups(node: Node, _: Wiring) -> bool:
    kernel, depth = node.input(1), node.input(0).dims[-1:]
    unpacking = kernel.made_by("DEQUANTIZE")
    is_quantized = (unpacking.input(0) if unpacking else kernel).is_quantized
    is_grouped = depth not in (kernel.dims[3:], (DYNAMIC,), ())
    return is_quantized and kernel.dims[1:3] == (1, 1) and is_grouped


@MISCOMPILES.add(_SELECTS, "with a condition of lower rank")
def _misplaces_condition(node: Node, _: Wiring) -> bool:
    return node.input(0).size != 1 and node.input(0).rank != node.output.rank


@MISCOMPILES.add(["FULLY_CONNECTED"], "on an input that it has to flatten")
def _flattens(node: Node, _: Wiring) -> bool:
    return layout(node.input(0))[3] != aligned(node.input(1))[3]


@MISCOMPILES.add(["FULLY_CONNECTED"], "on integers, where it joins axes into the batch")
def _joins_rows(node: Node, _: Wiring) -> bool:
    is_joined = not node.option("keep_num_dims") and layout(node.input(0))[1:3] != (1, 1)
    return is_joined and node.input(0).is_quantized


@MISCOMPILES.add(["FULLY_CONNECTED"], "with computed weights and a constant bias")
def _drops_bias(node: Node, _: Wiring) -> bool:
    return not is_unpacked(node.input(1)) and is_unpacked(node.input(2))


@MISCOMPILES.add(["MIRROR_PAD", "PAD", "PADV2"], "at rank 3, on a batch")
def _pads_batch(node: Node, _: Wiring) -> bool:
    return node.output.rank == 3 and layout(node.output)[0] != 1


@MISCOMPILES.add(["CUMSUM"], "along a negative axis, or along the first below rank 4")
def _misplaces_axis(node: Node, _: Wiring) -> bool:
    return any(axis < (node.input(0).rank != 4) for axis in node.input(1).ints or ())


@MISCOMPILES.add(["REVERSE_V2"], "along channels that do not come in fours")
def _reverses_channels(node: Node, _: Wiring) -> bool:
    rank, channels = node.output.rank or 1, layout(node.output)[3]
    is_last = any(axis % rank == rank - 1 for axis in node.input(1).ints or ())
    return is_last and channels > 4 and channels % 4 != 0


@MISCOMPILES.add(_LAYERS | POOLS, "right after padding, which it wrongly merges")
def absorbs_padding(node: Node, wiring: Wiring) -> bool:
    pad = data(node).made_by("PAD", "PADV2") if node.op in POOLS else data(node).made_by("PADV2")
    return pad is not None and len(wiring.readers(data(node))) == 1


@MISCOMPILES.add(_PAIRWISE | {"CONCATENATION"}, "on nothing but the pieces of one SPLIT")
def _rejoins(node: Node, wiring: Wiring) -> bool:
    split = node.input(0).made_by("SPLIT", "SPLIT_V")
    if split is None or any(value.producer is not split for value in node.inputs):
        return False
    whole = data(wiring.wired(split))
    is_identity = node.inputs == split.outputs and node.output.shape == whole.shape
    if is_identity and _is_passed_on(whole, wiring):
        return False
    return len(set(node.inputs)) > 1 and len(wiring.readers(split.output)) <= 1


@MISCOMPILES.add(_PAIRWISE | {"ADD_N"}, "on a function of a SPLIT's first piece, and another piece")
def _joins_the_split(node: Node, wiring: Wiring) -> bool:
    """The steps from the first piece become part of the SPLIT, which is yet to write the other."""
    for piece in node.inputs:
        split = piece.made_by("SPLIT", "SPLIT_V", "UNPACK")
        if split is None or piece is split.output or len(wiring.readers(split.output)) != 1:
            continue
        if not _reshapes_pieces(split) and _is_merged(split.output, node, wiring):
            return True
    return False


def _reshapes_pieces(split: Node) -> bool:
    """An UNPACK is a SPLIT, and a RESHAPE of each piece unless that would change nothing."""
    if split.op != "UNPACK" or not split.input(0).shape:
        return False
    shape = [*split.input(0).dims]
    shape[split.option("axis")] = 1
    return layout(Value(split.output.dtype, tuple(shape))) != layout(split.output)


def _is_merged(start: Value, end: Node, wiring: Wiring) -> bool:
    """Whether the steps from `start` to `end` need no kernel of their own."""

    def merges(step: Node) -> bool:
        is_idle = step.op == "RESHAPE" and layout(step.input(0)) == layout(step.output)
        return is_idle or step.op in _MERGED

    steps = {end}
    for _ in range(_LONGEST_CHAIN):
        values = {value for step in steps for value in wiring.inputs(step)}
        inner = {
            v for v in values if not wiring.is_output(v) and all(map(merges, wiring.readers(v)))
        }
        if start in inner:
            return True
        steps = {value.producer for value in inner if value.producer and merges(value.producer)}
    return False


@MISCOMPILES.add(
    ["CONCATENATION"], "of one tensor that is an input or output, or has other readers"
)
def _joins_one(node: Node, wiring: Wiring) -> bool:
    if len(node.inputs) != 1 or _is_passed_on(node.inputs[0], wiring):
        return False
    return wiring.is_output(node.inputs[0]) or layout(node.output)[0] in (1, DYNAMIC)


@MISCOMPILES.add(["SLICE", "STRIDED_SLICE"], "that copies one graph output to another")
def _copies_output(node: Node, wiring: Wiring) -> bool:
    x, result = node.input(0), node.output
    return x.shape == result.shape and wiring.is_output(x) and wiring.is_output(result)


@MISCOMPILES.add(["SLICE"], "with a result of dynamic size")
def _is_sized_late(node: Node, _: Wiring) -> bool:
    """The accelerator then refuses the whole model."""
    return DYNAMIC in node.output.dims


def _is_passed_on(value: Value, wiring: Wiring) -> bool:
    """Whether it is safe to drop an identity on it."""
    return not (value.is_input or wiring.is_output(value)) and len(wiring.readers(value)) == 1


@MISCOMPILES.add(["TRANSPOSE_CONV"], "with SAME padding at these sizes")
def guesses_padding(node: Node, _: Wiring) -> bool:
    """It works the padding out as for a convolution, without the size of the result."""
    shapes = [each.dims[1:3] for each in (node.input(2), node.input(1), node.output)]
    strides = node.option("stride_h"), node.option("stride_w")
    return not node.option("padding") and any(
        max(0, kernel - 1 - (size - 1) % stride) // 2
        != max(0, kernel + (size - 1) * stride - result) // 2
        for size, kernel, result, stride in zip(*shapes, strides, strict=False)
        if stride > 0 and DYNAMIC not in (size, result)
    )


def _scales_channels(node: Node, wiring: Wiring) -> bool:
    operands = wiring.inputs(node) if node.op in ("ADD", "MUL") else ()
    return any(is_stored(value) and is_by_channel(value) for value in operands)


@MISCOMPILES.add(
    _LAYERS | POOLS | REDUCTIONS | names("ADD MUL RSQRT SQUARE SUB"),
    "on a graph output, which it fuses away",
)
def swallows_output(node: Node, wiring: Wiring) -> bool:
    for value in node.inputs:
        source = value.producer
        if source is None or not wiring.is_output(value):
            continue
        if node.op in REDUCTIONS:
            is_fused = source.op == "ADD" and not any(map(is_stored, wiring.inputs(source)))
        elif node.op in _LAYERS | POOLS:
            is_fused = source.op in ("PAD", "PADV2") or _scales_channels(source, wiring)
        else:
            is_fused = source.op in _LAYERS and _scales_channels(node, wiring)
        is_fused = is_fused and not source.activation and len(wiring.readers(value)) == 1
        if is_fused or _is_inside_norm(value, wiring):
            return True
    return False


def _is_inside_norm(value: Value, wiring: Wiring) -> bool:
    below = wiring.readers(value)
    for _ in _NORM_STEPS:
        if any(value in _inner_values(node, wiring) for node in below if node.op == "MUL"):
            return True
        results = {wiring.result(node) for node in below if node.outputs}
        below = [node for result in results for node in wiring.readers(result)]
    return False


def _inner_values(node: Node, wiring: Wiring) -> list[Value]:
    """Return the inner values of the norm that ends in `node`, if one does."""
    found, step = [], node
    for ops in _NORM_STEPS:
        sources = [each for value in wiring.inputs(step) if (each := value.made_by(*ops.split()))]
        if not sources:
            return []
        step = sources[-1]
        found.append(step.output)
    return found if found[-2] in wiring.inputs(node) else []


@FLOAT16_MISCOMPILES.add(_LAYERS | names("DIV MUL"), "with factors beyond its range")
def _leaves_float16(node: Node, _: Wiring) -> bool:
    for value in node.inputs[:2]:
        if value.buffer is not None and value.dtype is DType.FLOAT32 and value.is_const:
            # The first few nearly always settle it, and large weights are best left unread.
            first = value.buffer.read(0, 4 * min(_SMALL, value.size or 0)).view(np.float32)
            if _is_beyond_float16(first) and _is_beyond_float16(np.asarray(value.array)):
                return True
    return False


def _is_beyond_float16(numbers: Array) -> bool:
    largest = float(max(numbers.max(initial=0), -numbers.min(initial=0)))
    return largest > float(_FLOAT16.max) or 0 < largest < float(_FLOAT16.smallest_normal)


_NAME = "LiteRT's GPU accelerator"
GPU = Delegate(
    _NAME,
    TYPES,
    limits=LIMITS,
    miscompiles=MISCOMPILES,
    miscompiles_travel=_MERGED,
    backends=(Kernels(_NAME, MISCOMPILES),),
)
GPU_FLOAT16 = Target(
    "a GPU in float16", missing=(), precision=DType.FLOAT16, miscompiles=FLOAT16_MISCOMPILES
)
