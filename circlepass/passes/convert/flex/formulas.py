"""Flex operators that are a short formula in builtins."""

from __future__ import annotations

import math
from collections.abc import Sequence

from circlepass.ir import DYNAMIC, DType, Value
from circlepass.passes.convert.flex.sizes import cast, shape_of
from circlepass.rewrite import Patch, require

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_NEAR_ZERO = 1 / 16
"""Within this of 0, adding 1 would round too much away, and five terms of a series do not."""


def _by_series(op: Patch, x: Value, terms: Sequence[float], elsewhere: Value) -> Value:
    """`terms` are the factors of x, x² and so on."""
    total = op.MUL(x, terms[-1])
    for term in terms[-2::-1]:
        total = op.MUL(op.ADD(total, term), x)
    return op.SELECT_V2(op.LESS(op.ABS(x), _NEAR_ZERO), total, elsewhere)


def log1p(op: Patch, x: Value) -> Value:
    return _by_series(op, x, [(-1) ** n / (n + 1) for n in range(5)], op.LOG(op.ADD(x, 1)))


def expm1(op: Patch, x: Value) -> Value:
    terms = [1 / math.factorial(n + 1) for n in range(5)]
    return _by_series(op, x, terms, op.SUB(op.EXP(x), 1))


def softplus(op: Patch, x: Value) -> Value:
    return op.ADD(op.RELU(x), log1p(op, op.EXP(op.NEG(op.ABS(x)))))


def selu(op: Patch, x: Value) -> Value:
    below_zero = op.MUL(op.ELU(op.MINIMUM(x, 0)), _SELU_SCALE * _SELU_ALPHA)
    return op.ADD(op.MUL(op.RELU(x), _SELU_SCALE), below_zero)


def equality(op: Patch, x: Value, y: Value, *, incompatible_shape_error: bool = True) -> Value:
    """Without that error, as from `==`, shapes that do not broadcast give one scalar."""
    is_sound = incompatible_shape_error or _always_broadcast(x, y)
    require(is_sound, "where the shapes do not broadcast it gives a scalar, and a builtin fails")
    return op.call("NOT_EQUAL" if op.root.kind.endswith("NotEqual") else "EQUAL", x, y)


def _always_broadcast(x: Value, y: Value) -> bool:
    if x is y or 1 in (x.size, y.size):
        return True
    if x.shape is None or y.shape is None:
        return False
    pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
    return all(1 in (a, b) or a == b != DYNAMIC for a, b in pairs)


def floor_divide(op: Patch, x: Value, y: Value) -> Value:
    """The builtin refuses a divisor of 0, also in floats."""
    return op.FLOOR(op.DIV(x, y)) if x.dtype.is_float else op.FLOOR_DIV(x, y)


def right_shift(op: Patch, x: Value, bits: Value) -> Value:
    return op.RIGHT_SHIFT(x, op.MAXIMUM(op.MINIMUM(bits, 31), 0))


def add_all(op: Patch, first: Value, *others: Value) -> Value:
    return op.ADD_N(first, *others) if others else cast(op, first, first.dtype)


def size(op: Patch, x: Value) -> Value:
    return op.REDUCE_PROD(op.SHAPE(x, out_type=op.root.output.dtype), [0])


def ones_like(op: Patch, x: Value) -> Value:
    return op.FILL(op.SHAPE(x, out_type=DType.INT32), op.constant(1, x.dtype))


def angle(op: Patch, y: Value, x: Value) -> Value:
    """The builtin does not broadcast."""
    if y.static_shape is None or y.shape != x.shape:
        both = op.BROADCAST_ARGS(*(op.SHAPE(each, out_type=DType.INT32) for each in (y, x)))
        y, x = op.BROADCAST_TO(y, both), op.BROADCAST_TO(x, both)
    return op.ATAN2(y, x)


def _by_channel(op: Patch, vector: Value, x: Value, data_format: bytes) -> Value:
    require(data_format in (b"NHWC", b"NCHW", b"NDHWC", b"NCDHW"), "the data format is unknown")
    if data_format.endswith(b"C"):
        return vector
    return op.RESHAPE(vector, [-1, *[1] * (len(shape_of(x)) - 2)])


def bias_add(op: Patch, x: Value, bias: Value, *, data_format: bytes = b"NHWC") -> Value:
    return op.ADD(x, _by_channel(op, bias, x, data_format))


def batch_norm(
    op: Patch,
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0,
    data_format: bytes = b"NHWC",
    is_training: bool = True,
) -> Value:
    require(not is_training, "this batch norm takes its statistics from the batch")
    factor = op.MUL(scale, op.RSQRT(op.ADD(variance, epsilon)))
    mean, factor, offset = (_by_channel(op, v, x, data_format) for v in (mean, factor, offset))
    return op.ADD(op.MUL(op.SUB(x, mean), factor), offset)


def real_fft_2d(op: Patch, x: Value, lengths: Value) -> Value:
    is_fit = lengths.ints and all(n > 0 and n.bit_count() == 1 for n in lengths.ints)
    require(is_fit, "RFFT2D takes only constant lengths that are powers of 2", lengths)
    return op.RFFT2D(x, lengths)


def real_fft(op: Patch, x: Value, length: Value) -> Value:
    rows = op.EXPAND_DIMS(x, -2)
    lengths = op.constant([1, *(length.ints or [0])])
    return op.SQUEEZE(real_fft_2d(op, rows, lengths), squeeze_dims=(-2,))
