"""Scales constant weights in whatever form they are stored, and keeps that form."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from circlepass.analysis.failure import MatchFailure, require
from circlepass.analysis.layers import LINEAR_LAYERS, Layer
from circlepass.ir import Array, Buffer, DType, Quantization, Value
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import VIEWS
from circlepass.rewrite.patch import Patch

_WIDENED_VECTOR = 8192
_WIDENED_MATRIX = 1024
"""Up to these sizes a float16 constant, such as a bias, may become float32."""


def stored_like(op: Patch, numbers: Array, original: Value, axis: int | None = None) -> Value:
    """`numbers` as the constant that takes the place of the float constant `original`.

    Each slice along `axis`, and each element of a vector, keeps its own precision.
    """
    with np.errstate(over="ignore"):
        single, half = numbers.astype(np.float32, copy=False), None
        if original.producer is not None:
            half = single.astype(np.float16)
    require(np.isfinite(single).all(), "the new constant would not be finite", original)
    if half is None:
        return op.constant(single)
    # Halving a float16 rounds only subnormals, by less than float32 rounds the large weights.
    is_vector = single.size in single.shape and single.size <= _WIDENED_VECTOR
    own = range(single.ndim) if is_vector else [] if axis is None else [axis % single.ndim]
    across = tuple(each for each in range(single.ndim) if each not in own)
    error, size = (np.abs(each).max(across, initial=0) for each in (half - single, single))
    if (error <= 2**-22 * size).all():
        return op.DEQUANTIZE(half)
    reason = "float16 cannot hold the new weights without rounding them again"
    require(is_vector or single.size <= _WIDENED_MATRIX, reason, original)
    return op.constant(single)


def scaled(op: Patch, weights: Value, factor: ArrayLike, axis: int = 0) -> Value:
    """`weights` times one factor, or one for each slice along `axis`. ABSENT stays ABSENT."""
    if not weights:
        return weights
    factors = np.asarray(factor, np.float32).reshape(-1)
    if (factors == factors[0]).all():
        factors = factors[:1]
    dequantize = weights.made_by("DEQUANTIZE")
    integers = dequantize.inputs[0] if dequantize else weights
    if integers.quantization is not None and integers.buffer is not None and not integers.is_const:
        integers = _rescaled(integers, integers.quantization, factors, axis)
        return op.DEQUANTIZE(integers) if dequantize else integers
    require(weights.is_const, "the weights are not a dense constant", weights)
    require(4 * (weights.size or 0) <= MAX_FOLDED_BYTES, "the weights are too large", weights)
    numbers = np.asarray(weights.const)
    with np.errstate(all="ignore"):
        numbers = numbers * _along(factors, axis, numbers.ndim)
    return stored_like(op, numbers, weights, axis if factors.size > 1 else None)


def _along(factors: Array, axis: int, rank: int) -> Array:
    return factors.reshape([-1 if each == axis % rank else 1 for each in range(rank)])


def _rescaled(weights: Value, quantization: Quantization, factors: Array, axis: int) -> Value:
    """Change the scales, and for a negative factor the weights' signs. Nothing is requantized."""
    along_scales = quantization.scale.size == factors.size and (
        quantization.axis == axis % (weights.rank or 1)
    )
    if not (factors.size == 1 or along_scales) or quantization.details or weights.opaque:
        raise MatchFailure("the weights do not have one scale for each factor", weights)
    with np.errstate(all="ignore"):
        scale = quantization.scale * np.abs(factors)
    usable = (scale >= np.finfo(np.float32).tiny).all() and np.isfinite(scale).all()
    require(usable, "the weights' scales would be zero or not finite", weights)
    buffer = weights.buffer
    if (factors < 0).any():
        integers = weights.array if weights.dtype is DType.INT8 else None
        if integers is None or quantization.zero_point.any() or integers.min(initial=0) == -128:
            raise MatchFailure("these quantized weights take only a positive factor", weights)
        buffer = Buffer.of(integers * _along(np.sign(factors).astype(np.int8), axis, integers.ndim))
    quantization = replace(quantization, scale=scale, carried={})
    return Value(weights.dtype, weights.shape, None, quantization, buffer, weights.sparsity)


def can_reorder(constant: Value, axis: int, length: int) -> bool:
    """Whether it is stored element by element, with `length` slices along `axis`."""
    stored = unpacking.inputs[0] if (unpacking := constant.made_by("DEQUANTIZE")) else constant
    is_plain = not (stored.quantization and stored.quantization.details)
    return is_plain and stored.array is not None and (stored.shape or (0,))[axis] == length


def reordered(op: Patch, constant: Value, places: Array, axis: int) -> Value:
    """Its slices along `axis` in the order of `places`, each with its scale."""
    if unpacking := constant.made_by("DEQUANTIZE"):
        return op.DEQUANTIZE(reordered(op, unpacking.inputs[0], places, axis))
    numbers, scheme = np.asarray(constant.array), constant.quantization
    # Old converters give a bias the axis of its weights.
    is_along = scheme and (numbers.ndim == 1 or scheme.axis == axis % numbers.ndim)
    if scheme and scheme.scale.size > 1 and is_along:
        zero_points = np.broadcast_to(scheme.zero_point, scheme.scale.shape)
        scheme = Quantization(scheme.scale[places], zero_points[places], scheme.axis)
    return op.constant(numbers.take(places, axis), quantization=scheme)


def rebuilt(
    op: Patch,
    layer: Layer,
    source: Value | None = None,
    weights: Value | None = None,
    bias: Value | Array | None = None,
    **options: Any,
) -> Value:
    """The layer again, with whichever parts are given in place of its own."""
    if bias is not None and not isinstance(bias, Value):
        bias = stored_like(op, bias, layer.bias)
    node, source, weights = layer.node, source or layer.source, weights or layer.weights
    inputs = [node.inputs[0], weights, source] if layer.is_transposed else [source, weights]
    inputs += node.inputs[len(inputs) :] if bias is None else [bias]
    op.take_activation(node)
    return op.clone(node, inputs, like=node.output, **options)


def scaled_result(op: Patch, value: Value, factor: float) -> Value:
    """`value * factor`: from a scaled copy of the layer that computes it, or else by a MUL."""
    layer = value.made_by(*LINEAR_LAYERS)
    if layer is not None and not layer.activation and value.dtype is DType.FLOAT32:
        try:
            constants = [scaled(op, each, factor) for each in layer.inputs[1:]]
        except MatchFailure:
            return op.MUL(value, factor)
        op.boundary.discard(value)
        return op.clone(layer, [layer.inputs[0], *constants], like=value)
    return op.MUL(value, factor)


def scale_next_layer(op: Patch, old: Value, new: Value, factor: float) -> bool:
    """Replace `old` by `new * factor` inside the one layer that reads it, if that can be done.

    `new` holds the elements of `old` in their order, in any shape.
    """
    value = old
    while (user := value.sole_user) and user.op in VIEWS and user.inputs[0] is value:
        value = user.output
    if user is None or user.op not in LINEAR_LAYERS or user.inputs[0] is not value:
        return False
    if (new.shape != value.shape or value is not old) and (value.shape or (-1, -1)).count(-1) > 1:
        return False
    try:
        weights = scaled(op, user.inputs[1], factor)
    except MatchFailure:
        return False
    if new.shape != value.shape:
        new = op.RESHAPE(new, value.shape, like=value)
    op.take_activation(user)
    op.replace(user.output, op.clone(user, [new, weights, *user.inputs[2:]], like=user.output))
    return True
