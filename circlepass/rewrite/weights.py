"""Scales constant weights in whatever form they are stored, and keeps that form."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from circlepass.graph import Array, DType, Quantization, Value
from circlepass.graph.operators import VIEWS
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.match.twins import LINEAR_LAYERS
from circlepass.rewrite.patch import Miss, Patch, require

_WIDENED_ELEMENTS = 8192
"""A float16 constant up to this size, such as a bias, may become float32."""


def stored_like(op: Patch, numbers: Array, original: Value) -> Value:
    """`numbers` as the constant that takes the place of the float constant `original`."""
    with np.errstate(over="ignore"):
        single, half = numbers.astype(np.float32, copy=False), None
        if original.producer is not None:
            half = single.astype(np.float16)
    require(np.isfinite(single).all(), "the new constant would not be finite", original)
    if half is None:
        return op.constant(single)
    # Halving a float16 rounds only subnormals, by less than float32 rounds the large weights.
    if np.abs(half - single).max(initial=0) <= 2**-22 * np.abs(single).max(initial=0):
        return op.DEQUANTIZE(half)
    reason = "float16 cannot hold the new weights without rounding them again"
    require(single.size <= _WIDENED_ELEMENTS, reason, original)
    return op.constant(single)


def scaled(op: Patch, weights: Value, factor: ArrayLike, axis: int = 0) -> Value:
    """`weights` times one factor, or one for each slice along `axis`. ABSENT stays ABSENT."""
    if not weights:
        return weights
    factors = np.asarray(factor, np.float32).reshape(-1)
    if (factors == factors[0]).all():
        factors = factors[:1]
    if weights.quantization is not None and weights.buffer is not None and not weights.is_const:
        return _rescaled(weights, weights.quantization, factors, axis)
    require(weights.is_const, "the weights are not a dense constant", weights)
    require(4 * (weights.size or 0) <= MAX_FOLDED_BYTES, "the weights are too large", weights)
    numbers = np.asarray(weights.const)
    shape = [-1 if each == axis % numbers.ndim else 1 for each in range(numbers.ndim)]
    with np.errstate(all="ignore"):
        return stored_like(op, numbers * factors.reshape(shape), weights)


def _rescaled(weights: Value, quantization: Quantization, factors: Array, axis: int) -> Value:
    """Only the scales change: the codes stay in the file where they are."""
    along_scales = quantization.scale.size == factors.size and (
        quantization.axis == axis % (weights.rank or 1)
    )
    scale = quantization.scale * factors if factors.size == 1 or along_scales else None
    if scale is None or quantization.details or weights.opaque:
        raise Miss("the weights are quantized along another axis than the factor's", weights)
    usable = (scale >= np.finfo(np.float32).tiny).all() and np.isfinite(scale).all()
    require(usable, "quantized weights take only a positive factor", weights)
    quantization = replace(quantization, scale=scale, carried={})
    return Value(weights.dtype, weights.shape, None, quantization, weights.buffer, weights.sparsity)


def scaled_result(op: Patch, value: Value, factor: float) -> Value:
    """`value * factor`: from a scaled copy of the layer that computes it, or else by a MUL."""
    layer = value.made_by(*LINEAR_LAYERS)
    if layer is not None and not layer.activation and value.dtype is DType.FLOAT32:
        try:
            constants = [scaled(op, each, factor) for each in layer.inputs[1:]]
        except Miss:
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
    except Miss:
        return False
    if new.shape != value.shape:
        new = op.RESHAPE(new, value.shape, like=value)
    op.take_activation(user)
    op.replace(user.output, op.clone(user, [new, weights, *user.inputs[2:]], like=user.output))
    return True
