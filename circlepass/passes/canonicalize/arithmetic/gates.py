"""Arithmetic moves from a large tensor to the small gate that multiplies it.

ConvNeXt V2's response normalization, x * gate * gamma + beta + x, then takes two passes over x.
"""

import numpy as np

from circlepass.analysis.downstream import require_free_rounding
from circlepass.analysis.work import elements
from circlepass.ir import DType
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, constant, ops, require
from circlepass.rewrite import Pass, Stage

_TIMES_SMALLER = 8
_MAX_FACTOR = 16
"""A larger factor could overflow the gate, where a small x would have kept the product finite."""


def _is_small(gate: Value, x: Value) -> bool:
    return gate.shape is not None and _TIMES_SMALLER * elements(gate) <= elements(x)


class FactorIntoGate(Pattern):
    stage = Stage.POLISH  # The next layer's weights would take the factor for nothing.

    def pattern(self, x: Expr, gate: Expr, scale: Expr) -> Expr:
        after = ops.MUL(ops.MUL(x, gate), constant(scale))
        return after | ops.MUL(ops.MUL(x, constant(scale)), gate)

    def replacement(self, op: Patch, x: Value, gate: Value, scale: Value) -> Value | None:
        if gate.is_const or not scale.size or not _is_small(gate, x):
            return None
        if not _is_small(scaled := op.MUL(gate, scale), x):
            return None
        limit = 1 if op.context.target.precision is DType.FLOAT16 else _MAX_FACTOR
        if not np.abs(np.asarray(scale.const)).max() <= limit:
            return None
        require_free_rounding(op.root.output)
        return op.activated(op.MUL(x, scaled))


class ResidualIntoGate(Pattern):
    stage = Stage.POLISH

    def pattern(self, x: Expr, gate: Expr, shift: Expr) -> Expr:
        gated = ops.MUL(x, gate)
        return ops.ADD(x, gated) | ops.ADD(x, ops.ADD(gated, constant(shift)))

    def replacement(self, op: Patch, x: Value, gate: Value, shift: Value | None) -> Value | None:
        if gate.is_const or not _is_small(gate, x):
            return None
        require_free_rounding(op.root.output)
        result = op.MUL(x, op.ADD(gate, 1.0))
        return op.activated(result if shift is None else op.ADD(result, shift))


class SquareOfMagnitude(Pattern):
    """Remove an ABS before a square."""

    name = "remove_unnecessary_abs"
    stage = Stage.PREPARE  # It may complete a norm.

    def pattern(self, x: Expr) -> Expr:
        size = ops.ABS(x).named("magnitude")
        return ops.SQUARE(size) | ops.POW(size, 2) | ops.MUL(size, size)

    def replacement(self, op: Patch, x: Value, magnitude: Node) -> Value:
        require(op.root.output.shape == magnitude.output.shape, "the exponent broadcasts")
        return op.activated(op.SQUARE(x))


PASSES = [
    Pass(
        "merge_into_gate",
        "Turn x * gate * c into x * (gate * c), and x + x * gate into x * (gate + 1), where the "
        "gate is small.",
        *(FactorIntoGate, ResidualIntoGate),
    )
]
