"""Reads the numbers of constants, however they are stored."""

from __future__ import annotations

import numpy as np

from circlepass.ir import (
    Array,
    DType,
    Quantization,
    Value,
)


def stored_elements(value: Value) -> Array | None:
    """Like `Value.array`, but also for 4-bit codes, and for what a sparse tensor keeps (flat)."""
    if value.buffer is None or value.opaque or value.size is None:
        return None
    raw, dtype = value.buffer.raw, value.dtype.numpy
    if value.sparsity:
        return None if dtype is None else raw[: raw.size - raw.size % dtype.itemsize].view(dtype)
    if value.dtype not in (DType.INT4, DType.UINT4) or 2 * raw.size < value.size:
        return value.array
    high = np.stack([raw << 4, raw], -1).reshape(-1)[: value.size]  # The low half comes first.
    signed = high.view(np.int8) if value.dtype is DType.INT4 else high
    return (signed >> 4).reshape(value.shape or ())


def dequantized(codes: Array, quantization: Quantization | None) -> Array | None:
    """The float32 numbers that `codes` stand for, or None for a scheme that is not affine."""
    if codes.dtype == np.float16:
        return codes.astype(np.float32)
    if quantization is None or quantization.details or codes.dtype.kind not in "iu":
        return None
    scale, zero_point = quantization.scale, quantization.zero_point
    shape = [-1 if axis == quantization.axis else 1 for axis in range(codes.ndim)]
    if scale.size == 1:
        shape = []
    elif -1 not in shape or codes.shape[quantization.axis] != scale.size:
        return None
    if zero_point.size not in (1, scale.size):
        return None
    wide = np.float32 if codes.itemsize <= 2 else np.float64
    offset = np.broadcast_to(zero_point, scale.shape).reshape(shape)
    return np.asarray(np.subtract(codes, offset, dtype=wide) * scale.reshape(shape), np.float32)
