"""Tells constants from computed values, and reads their numbers however they are stored."""

from __future__ import annotations

import numpy as np

from circlepass.ir.dtypes import Array, DType, Quantization
from circlepass.ir.node import Node
from circlepass.ir.sparsity import to_dense
from circlepass.ir.value import Value


def is_stored(value: Value) -> bool:
    """Whether it is a constant in any form, or float16 behind a DEQUANTIZE."""
    return value.buffer is not None or value.opaque or value.is_const


def packed_form(value: Value) -> Value:
    """The value from which DENSIFY and DEQUANTIZE make `value`, or else `value` itself."""
    node = value.made_by("DENSIFY", "DEQUANTIZE")
    return packed_form(node.inputs[0]) if node else value


def is_unpacked(value: Value) -> bool:
    """Whether it is a constant once a runtime has expanded sparse and quantized ones."""
    return packed_form(value).buffer is not None


def reads_only_constants(node: Node) -> bool:
    return all(map(is_stored, filter(None, node.inputs)))


def stored_elements(value: Value) -> Array | None:
    """Like `Value.array`, but also for 4-bit values, and for what a sparse tensor keeps (flat)."""
    if value.buffer is None or value.opaque or value.size is None:
        return None
    raw, dtype = value.buffer.raw, value.dtype.numpy
    if value.sparsity:
        return None if dtype is None else raw[: raw.size - raw.size % dtype.itemsize].view(dtype)
    if value.dtype not in (DType.INT4, DType.UINT4) or 2 * raw.size < value.size:
        return value.array
    high = np.stack([raw << 4, raw], -1).reshape(-1)[: value.size]  # The low half comes first.
    signed = high.view(np.int8) if value.dtype is DType.INT4 else high
    return (signed >> 4).reshape(value.dims)


def dense_elements(value: Value) -> Array | None:
    """Like `stored_elements`, but a sparse tensor is filled in. None if its indices are damaged."""
    elements = stored_elements(value)
    if elements is None or not value.sparsity:
        return elements
    try:
        return to_dense(elements, value.dims, value.sparsity)
    except ValueError:
        return None


def dequantized(integers: Array | None, quantization: Quantization | None) -> Array | None:
    """The float32 numbers that `integers` stand for, or None for a scheme that is not known."""
    if integers is None:
        return None
    if integers.dtype == np.float16:
        return integers.astype(np.float32)
    if quantization is None or integers.dtype.kind not in "iu":
        return None
    if quantization.details:
        return _from_blocks(integers, block_fields(quantization))
    scale, zero_point = quantization.scale, quantization.zero_point
    shape = [-1 if axis == quantization.axis else 1 for axis in range(integers.ndim)]
    if scale.size == 1:
        shape = []
    elif -1 not in shape or integers.shape[quantization.axis] != scale.size:
        return None
    if zero_point.size not in (1, scale.size):
        return None
    wide = np.float32 if integers.itemsize <= 2 else np.float64
    offset = np.broadcast_to(zero_point, scale.shape).reshape(shape)
    return np.asarray(np.subtract(integers, offset, dtype=wide) * scale.reshape(shape), np.float32)


def block_fields(quantization: Quantization | None) -> dict[str, object]:
    details = quantization.details if quantization else None
    return details[1] if details and details[0] == "BlockwiseQuantization" else {}


def _from_blocks(integers: Array, fields: dict[str, object]) -> Array | None:
    scales, size = fields.get("scales"), fields.get("block_size")
    factors = scales.array if isinstance(scales, Value) and not fields.get("zero_points") else None
    if factors is None or not isinstance(size, int) or factors.size * size != integers.size:
        return None
    numbers = integers.reshape(-1, size) * factors.reshape(-1, 1).astype(np.float32)
    return numbers.reshape(integers.shape)
