"""Layers and constants of a fully quantized model."""

import numpy as np

from circlepass.ir import DType, Quantization, Value
from tests.support import tensor, weights
from tests.support.layers import STRIDES, C, int8

TYPES = {"float": None, "int8": DType.INT8, "int16": DType.INT16}


def ranged(shape, dtype, low=-4.0, high=5.0):
    """A tensor for the numbers from `low` to `high`: float32 where `dtype` is None."""
    if dtype is None:
        return tensor(shape)
    if dtype is DType.INT16:
        return Value(dtype, shape, None, Quantization.of(max(-low, high) / 32767))
    scale, lowest = (high - low) / 255, np.iinfo(dtype.numpy).min
    return Value(dtype, shape, None, Quantization.of(scale, lowest - round(low / scale)))


def codes(op, numbers, dtype):
    numbers = np.asarray(numbers, np.float32)
    scheme = ranged((), dtype, min(numbers.min(), 0), max(numbers.max(), 0)).quantization
    if scheme is None:
        return op.constant(numbers)
    return op.constant(np.rint(numbers / scheme.scale[0]) + scheme.zero_point[0], dtype, scheme)


def layer(op, x, kind="CONV_2D", taps=(3, 3), span=(-9.0, 8.0), axis=0, **options):
    """A layer in the type of `x`, whose results have the range `span`. `axis` is None for
    weights with one scale."""
    shape = {"FULLY_CONNECTED": (C, C), "DEPTHWISE_CONV_2D": (1, *taps, C)}.get(kind, (C, *taps, C))
    kernel, bias, like = weights(*shape) / np.sqrt(np.prod(shape) / C) / 2, weights(C), None
    if x.is_quantized:
        kernel = int8(op, kernel, 3 if kind == "DEPTHWISE_CONV_2D" and axis == 0 else axis)
        scales = x.quantization.scale * kernel.quantization.scale
        wide = DType.INT64 if x.dtype is DType.INT16 else DType.INT32
        bias = op.constant(np.rint(bias / scales), wide, Quantization.of(scales))
        like = ranged(None, x.dtype, *span)
    if kind != "FULLY_CONNECTED":
        options = STRIDES | ({"depth_multiplier": 1} if "DEPTH" in kind else {}) | options
    if kind == "TRANSPOSE_CONV":
        return op.call(kind, x.shape, kernel, x, bias, like=like, **options)
    return op.call(kind, x, kernel, bias, like=like, **options)


def step(op, kind, x, numbers, span=(-12.0, 12.0), swapped=False, **options):
    """An operator on `x` and a constant."""
    dtype = x.dtype if x.is_quantized else None
    operands = [x, codes(op, numbers, dtype)][:: -1 if swapped else 1]
    return op.call(kind, *operands, like=dtype and ranged(None, dtype, *span), **options)


def moved(op, kind, x, *operands):
    """SPACE_TO_BATCH_ND or its inverse."""
    return op.call(kind, x, *operands, like=Value(x.dtype, None, None, x.quantization))
