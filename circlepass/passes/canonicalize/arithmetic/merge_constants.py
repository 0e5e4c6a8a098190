"""Chains of arithmetic with constants become one MUL, one ADD, or one of each."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from circlepass.analysis.affine import (
    IMMODERATE,
    SCALES,
    SHIFTS,
    Affine,
    AffineStep,
    chain,
    is_moderate,
)
from circlepass.analysis.downstream import require_free_rounding
from circlepass.ir import Array
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, constant, ops, require
from circlepass.rewrite import MatchFailure, Pass, Rule, Stage
from circlepass.rewrite.weights import stored_like

_ROUNDING_ON_PURPOSE = 16
_LARGEST_HALF = float(np.finfo(np.float16).max)


def _stored(op: Patch, numbers: Array, constants: Sequence[Value]) -> Value:
    """Store `numbers` as the one constant that replaces all the `constants`."""
    largest = max(constants, key=lambda each: each.size or 0)
    return op.constant(numbers) if numbers.size == 1 else stored_like(op, numbers, largest)


def _require_mergeable(node: Node, constants: Sequence[Value]) -> None:
    size = math.prod(np.broadcast_shapes(*(each.dims for each in constants)))
    largest = max(each.size or 0 for each in constants)
    require(size <= largest, "the merged constant would be larger")
    require_free_rounding(node.output)


class MergeSteps(Rule):
    """Merges steps in a row, each of one of its `kinds`: (x * a) / b, (x + a) * b + c."""

    def __init__(self, *kinds: Collection[str]) -> None:
        self.kinds, self.roots = kinds, kinds[-1]

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        steps = chain(node, len(self.kinds))
        if len(steps) < len(self.kinds):
            return None
        if any(step.node.op not in kind for step, kind in zip(steps, self.kinds, strict=True)):
            return None
        x, constants = steps[0].source, [step.constant for step in steps]
        _require_mergeable(node, constants)
        merged = Affine.of(steps)
        was_half = all(np.abs(step.numbers).max() <= _LARGEST_HALF for step in steps)
        is_half = np.abs(merged.scale).max() <= _LARGEST_HALF
        require(is_half or not was_half, "the merged factor would be infinite in float16")
        options = {"fused_activation_function": op.take_activation(node)}
        if not any(step.is_shift for step in steps):
            return op.MUL(x, _stored(op, merged.scale, constants), **options)
        shift = _stored(op, merged.shift, constants)
        if not all(step.is_shift for step in steps):
            return op.ADD(op.MUL(x, _stored(op, merged.scale, constants)), shift, **options)
        if np.abs(merged.shift).max() * _ROUNDING_ON_PURPOSE < np.abs(steps[0].numbers).max():
            raise MatchFailure("these shifts cancel, and so are there to round")
        return op.ADD(x, shift, **options) if merged.scale == 1 else op.SUB(shift, x, **options)


class MergeIntoDividend(Pattern):
    """a / (x * b) is (a / b) / x."""

    stage = Stage.SIMPLIFY

    def pattern(self, a: Expr, x: Expr, b: Expr) -> Expr:
        return ops.DIV(constant(a), ops(*SCALES)(x, constant(b)).named("scaling"))

    def replacement(self, op: Patch, a: Value, x: Value, b: Value, scaling: Node) -> Value | None:
        step = AffineStep.of(scaling)
        if step is None or not a.size:
            return None
        _require_mergeable(op.root, [a, b])
        with np.errstate(all="ignore"):
            quotient = np.asarray(a.const) / step.numbers
        require(is_moderate(step.numbers) and is_moderate(quotient), IMMODERATE, b)
        return op.clone(op.root, [_stored(op, quotient, [a, b]), x])


PASSES = [
    Pass(
        "fuse_mul_with_div",
        "Merge the constants of a MUL and the DIV after it: (x * a) / b, and a / (x * b).",
        MergeSteps(["MUL"], ["DIV"]),
        MergeIntoDividend,
    ),
    Pass(
        "merge_constants",
        "Shorten chains of ADD, SUB, MUL and DIV by constants, unless they overflow or cancel.",
        MergeSteps(SHIFTS, SHIFTS),
        MergeSteps(SCALES, ["MUL"]),
        MergeSteps(["DIV"], ["DIV"]),
        MergeSteps(SCALES, SHIFTS, SCALES),
        MergeSteps(SHIFTS, SCALES, SHIFTS),
    ),
]
