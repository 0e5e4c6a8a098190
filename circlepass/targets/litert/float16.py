"""XNNPACK on ARMv8.2, which computes a float32 file in float16 if its metadata allows that."""

from __future__ import annotations

import re

import numpy as np

from circlepass.ir import Array, DType, Model, Node
from circlepass.ir.constants import is_unpacked
from circlepass.ir.wiring import Wiring
from circlepass.ops import names
from circlepass.targets.tables import Faults
from circlepass.targets.target import Target

_SMALLEST = float(np.finfo(np.float16).smallest_normal)
_LAYERS = names("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV")

MISCOMPILES = Faults("""
GELU: float32 -> on large negative numbers
BATCH_MATMUL: float32 adj_x -> with adj_x
""")


def is_marked_for_float16(model: Model) -> bool:
    """The mark lists types, and then that of sums. Converters give "fp16accfp32" to every file with
    float16 weights, and XNNPACK computes those in float32."""
    marks = (each.buffer for each in model.metadata if each.name == "reduced_precision_support")
    return any(re.match(b"(bf16)?fp16(bf16)?accfp16", each.raw.tobytes()) for each in marks)


@MISCOMPILES.add(["BATCH_MATMUL"], "with a constant operand")
def _has_a_constant(node: Node, _: Wiring) -> bool:
    """Where float16 is forced, the model then fails to load, as it does with `adj_x`."""
    return node.output.dtype is DType.FLOAT32 and any(map(is_unpacked, node.inputs))


@MISCOMPILES.add(_LAYERS, "with a channel whose weights are subnormal")
def _loses_a_channel(node: Node, _: Wiring) -> bool:
    weights = node.input(1)
    numbers = weights.array if weights.dtype is DType.FLOAT32 else None
    if numbers is None or not numbers.ndim or not numbers.size:
        return False
    sizes = np.abs(numbers)
    by_channel = sizes.reshape(len(sizes), -1).max(1), sizes.reshape(-1, sizes.shape[-1]).max(0)
    return any(map(_has_subnormals, by_channel))


@MISCOMPILES.add(["DIV", "MUL"], "with a subnormal factor")
def _loses_a_factor(node: Node, _: Wiring) -> bool:
    factors = (each for each in node.inputs if each.is_const and each.dtype is DType.FLOAT32)
    return any(_has_subnormals(np.abs(np.asarray(each.const))) for each in factors)


def _has_subnormals(sizes: Array) -> bool:
    """Those that float16 holds exactly do no harm."""
    small = sizes[sizes < _SMALLEST]
    return bool((small != small.astype(np.float16)).any())


XNNPACK_FLOAT16 = Target("XNNPACK in float16", missing=(), miscompiles=MISCOMPILES)
