"""The pieces from which a recognised norm is built anew."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import TypeAlias

import numpy as np

from circlepass.analysis.algebra import Polynomial
from circlepass.analysis.axes import AxisList, Layout, extent, flat, lies_within
from circlepass.analysis.moments import CENTRED, INVERSE, MEAN, POWER, VARIANCE, Formula, Parameter
from circlepass.analysis.norms import Norm
from circlepass.ir import DYNAMIC, DType, Node, Shape, Value
from circlepass.ops import Builder
from circlepass.passes.common.views import reshaped
from circlepass.rewrite import Patch, require
from circlepass.rewrite.weights import stored_like

Factor: TypeAlias = Value | float
"""A scale or a bias that is ready to be an operand."""

_TYPICAL_SIZE = 16
"""This stands in for a dynamic dimension."""


class Statistics:
    """The shortest two-pass chain to the inverse deviation. A patch drops what is not used."""

    def __init__(
        self, op: Builder, x: Value, norm: Norm, dimensions: list[int], has_square: bool = True
    ) -> None:
        self.parts: list[tuple[Formula, Value]] = []
        self.centred = x
        if norm.is_centred:
            mean = op.MEAN(x, dimensions, keep_dims=True)
            self.centred = op.SUB(x, mean)
            self.parts = [(MEAN, mean), (CENTRED, self.centred)]
        squares = op.SQUARE(self.centred) if has_square else op.MUL(self.centred, self.centred)
        variance = op.MEAN(squares, dimensions, keep_dims=True)
        radicand = op.ADD(variance, norm.epsilon) if norm.epsilon else variance
        self.inverse = op.RSQRT(radicand)
        spread = VARIANCE if norm.is_centred else POWER
        self.parts += [(spread, variance), (spread + Polynomial.number(norm.epsilon), radicand)]
        if not norm.moments.outer_epsilon and norm.moments.correction == 1:
            self.parts.append((INVERSE, self.inverse))

    def normalised(self, op: Builder, scale: Factor, bias: Factor) -> Value:
        if elements(op.MUL(self.inverse, scale).shape) < elements(self.centred.shape):
            return affine(op, op.MUL(self.centred, affine(op, self.inverse, scale, 0.0)), 1.0, bias)
        # Scale and bias come last, from where they can move on into the next layer.
        return affine(op, op.MUL(self.centred, self.inverse), scale, bias)


def affine(op: Builder, value: Value, scale: Factor, bias: Factor) -> Value:
    value = value if scale == 1 else op.MUL(value, scale)
    return value if bias == 0 else op.ADD(value, bias)


def placed(op: Patch, norm: Norm, factor: Parameter | float) -> Factor:
    """A scale or a bias in the shape that broadcasts against `norm.x`."""
    if not isinstance(factor, Parameter):
        return factor
    is_aligned = lies_within(factor.layout, norm.layout)
    if is_aligned and len(factor.layout) <= (norm.result.rank or 0):
        return _in_layout(op, norm, factor, factor.layout)
    axes = set(flat(factor.layout))
    groups = tuple(group if axes.issuperset(group) else () for group in norm.layout)
    return _in_layout(op, norm, factor, groups)


def vector(op: Patch, norm: Norm, factor: Parameter | float, axes: AxisList) -> Value | None:
    """A scale or a bias as one entry for each place on `axes`, if it varies along just those."""
    size = extent(axes, norm.moments.sizes)
    if not isinstance(factor, Parameter):
        return None if size == DYNAMIC else op.constant(np.full(size, factor, np.float32))
    return _in_layout(op, norm, factor, (axes,)) if flat(factor.layout) == axes else None


def vectors(op: Patch, norm: Norm, axes: AxisList) -> tuple[Value, Value, Factor, Factor]:
    """The gamma and beta of an operator, and the scale and bias that are left to follow it.

    What varies along other axes stays outside, and so does a bias that follows such a scale.
    """
    reason = "gamma and beta need a fixed number of channels"
    ones, zeros = (require(vector(op, norm, fill, axes), reason, norm.x) for fill in (1.0, 0.0))
    gamma = vector(op, norm, norm.scale, axes)
    if gamma is None:
        return ones, zeros, placed(op, norm, norm.scale), placed(op, norm, norm.bias)
    beta = vector(op, norm, norm.bias, axes)
    return gamma, beta or zeros, 1.0, 0.0 if beta else placed(op, norm, norm.bias)


def as_rows(op: Patch, norm: Norm, value: Value, ranks: Container[int]) -> tuple[Value, AxisList]:
    """`value`, which is laid out like x, with just the normalised axes in its last dimension."""
    require(norm.is_trailing, "the normalised axes are not the last ones", norm.x)
    others, axes = flat(norm.layout[: norm.dimensions[0]]), flat(norm.layout[norm.dimensions[0] :])
    if len(norm.layout) not in ranks or norm.layout[-1] != axes:
        shape = tuple(extent(group, norm.moments.sizes) for group in ((), others, axes))
        value = reshaped(op, value, shape)
    return value, axes


def _in_layout(op: Patch, norm: Norm, factor: Parameter, layout: Layout) -> Value:
    value = factor.value
    shape = tuple(extent(group, norm.moments.sizes) for group in layout)
    require(flat(layout) == flat(factor.layout), "its axes are in another order than x's", value)
    if value.dtype is DType.FLOAT32 and (shape == value.shape or not value.is_const):
        return reshaped(op, value, shape)
    require(value.is_const, "this scale or bias is computed, and not float32", value)
    return stored_like(op, np.asarray(value.const).reshape(shape), value)


def has_kernel(op: Patch, kind: str, x: Value) -> bool:
    """Whether the target runs `kind` at the sizes of `x`."""
    like = Value(x.dtype, x.declared_shape)
    return op.context.has(kind) and not op.context.target.unsupported(Node(kind, [like], [like]))


def kernel_epsilon(epsilon: float) -> float:
    """onert takes an epsilon of 0 for one that is not set, and puts in its own."""
    return epsilon or float(np.finfo(np.float32).tiny)


def elements(shape: Shape | None) -> int:
    return math.prod(_TYPICAL_SIZE if size == DYNAMIC else size for size in shape or ())
