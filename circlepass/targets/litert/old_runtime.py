"""Where tflite-runtime 2.14 falls short of today's LiteRT, with XNNPACK or without."""

from __future__ import annotations

from dataclasses import replace
from itertools import groupby

from circlepass.ir.node import Node
from circlepass.ir.wiring import Wiring
from circlepass.ops import oldest_runtime, windows_of
from circlepass.targets.tables import Faults, Types
from circlepass.targets.target import Target

TESTED = (2, 14)

TYPES = Types("""
DIV: float32 uint8 int32
NEG: float32 int32 int64
MIRROR_PAD: float32 int8 uint8 int16 int32 int64
RESIZE_NEAREST_NEIGHBOR: float32 int8 uint8 int16
""")

LIMITS = Faults("""
EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR NOT_EQUAL POW
    PRELU SQUARED_DIFFERENCE: rank>4 broadcasts -> with a broadcast above rank 4
DIV MAXIMUM MINIMUM SUB: rank>5 broadcasts -> with a broadcast above rank 5
EQUAL FLOOR GATHER GREATER GREATER_EQUAL LESS LESS_EQUAL LOGISTIC MAXIMUM MINIMUM NOT_EQUAL PAD
    PADV2 QUANTIZE REVERSE_V2 ROUND SELECT SELECT_V2 STRIDED_SLICE TANH TILE: float16 -> on float16
FILL SELECT SELECT_V2 SLICE STRIDED_SLICE TILE TRANSPOSE: out:float64 -> on float64
GELU GREATER LESS_EQUAL PRELU TILE: int16 -> on int16
QUANTIZE: int8|uint8 out:int16 -> from 8 bits to 16
FILL: out:uint8 -> on uint8
SPLIT: int64 -> on int64
L2_NORMALIZATION: rank>4 -> above rank 4
TRANSPOSE_CONV: hybrid -> on floats with quantized weights
""")

MISCOMPILES = Faults()


@LIMITS.add(["MUL"], "above rank 4, with an operand that is broadcast along separate axes")
def _broadcasts_apart(node: Node, _: Wiring) -> bool:
    full = node.output.dims
    if len(full) <= 4:
        return False
    for value in node.inputs:
        sizes = zip((*[1] * len(full), *value.dims)[-len(full) :], full, strict=True)
        runs = groupby(size == 1 for size, wanted in sizes if wanted != 1)
        if sum(is_broadcast for is_broadcast, _ in runs) > 1:
            return True
    return False


@MISCOMPILES.add(["PRELU"], "with one slope for several channels")
def _has_one_slope(node: Node, _: Wiring) -> bool:
    return node.input(1).size == 1 and (node.input(0).shape or (1,))[-1] != 1


@MISCOMPILES.add(["BATCH_MATMUL"], "with adj_x and a right operand that is broadcast")
def _transposes_and_broadcasts(node: Node, _: Wiring) -> bool:
    right, result = node.input(1).dims, node.output.dims
    return bool(node.option("adj_x")) and len(right) > 2 and right[-3] == 1 != result[-3:][0]


@MISCOMPILES.add(
    ["CONV_2D", "DEPTHWISE_CONV_2D"], "with SAME padding and a stride beyond its kernel"
)
def _pads_negatively(node: Node, _: Wiring) -> bool:
    """XNNPACK takes the padding to be negative where the last window ends before the image does.
    That depends on the image's size, which a caller can change."""
    windows = windows_of(node)
    is_padded = any(each.pads is None for each in windows)
    return is_padded and any(each.stride > each.span for each in windows)


def too_new_for(release: tuple[int, ...]) -> Faults:
    faults = Faults()
    faults.add(["*"], "in a newer form")(lambda n, _: oldest_runtime(n)[:2] > release)
    return faults


KERNELS = Target("tflite-runtime 2.14", TYPES, (), LIMITS, MISCOMPILES)
"""This target holds the faults that no operator's version tells."""
OLD_RUNTIME = replace(KERNELS, limits=LIMITS.joined(too_new_for(TESTED)))
