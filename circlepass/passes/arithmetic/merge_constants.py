"""Chains of arithmetic with constants become one MUL, one ADD, or one of each."""

import math
from collections.abc import Collection, Sequence

import numpy as np

from circlepass.analysis.affine import SCALES, SHIFTS, Affine, Step, chain, is_moderate
from circlepass.analysis.downstream import is_rounded_later
from circlepass.ir import Array, Node, Value
from circlepass.rewrite import Pass, Patch, Rule
from circlepass.rewrite.weights import stored_like

_ROUNDING_ON_PURPOSE = 16


def _merges(node: Node, constants: Sequence[Value]) -> bool:
    """Whether they make a constant no larger than one of them, and may round another way."""
    shape = np.broadcast_shapes(*(each.shape or () for each in constants))
    is_small = math.prod(shape) <= max(each.size or 0 for each in constants)
    return is_small and not is_rounded_later(node.output)


def _stored(op: Patch, numbers: Array, constants: Sequence[Value]) -> Value:
    largest = max(constants, key=lambda each: each.size or 0)
    return op.constant(numbers) if numbers.size == 1 else stored_like(op, numbers, largest)


class MergePair(Rule):
    """(x * a) * b, (x * a) / b, (x + a) - b, a - (b - x) and the like."""

    def __init__(self, first: Collection[str], second: Collection[str]) -> None:
        self.first, self.roots = first, second

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        steps = chain(node, 2)
        constants = [step.constant for step in steps]
        if len(steps) < 2 or steps[0].node.op not in self.first or not _merges(node, constants):
            return None
        x, merged = steps[0].source, Affine.of(steps)
        options = {"fused_activation_function": op.take_activation(node)}
        if not steps[0].is_shift:
            return op.MUL(x, _stored(op, merged.scale, constants), **options)
        if np.abs(merged.shift).max() * _ROUNDING_ON_PURPOSE < np.abs(steps[0].numbers).max():
            return None  # (x + 1) - 1 has no purpose but to round x.
        shift = _stored(op, merged.shift, constants)
        return op.ADD(x, shift, **options) if merged.scale == 1 else op.SUB(shift, x, **options)


class MergeTriple(Rule):
    """(x * a + b) * c and (x + a) * b + c."""

    roots = SHIFTS | SCALES

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        steps = chain(node, 3)
        if len(steps) < 3 or not steps[0].is_shift == steps[2].is_shift != steps[1].is_shift:
            return None
        constants = [step.constant for step in steps]
        if not _merges(node, constants):
            return None
        merged = Affine.of(steps)
        return op.ADD(
            op.MUL(steps[0].source, _stored(op, merged.scale, constants)),
            _stored(op, merged.shift, constants),
            fused_activation_function=op.take_activation(node),
        )


class MergeIntoDividend(Rule):
    """a / (x * b) is (a / b) / x."""

    roots = ("DIV",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        dividend, divisor = node.inputs
        step = Step.of(divisor.producer) if dividend.is_const and divisor.sole_user else None
        if step is None or step.is_shift or step.node.activation or not dividend.size:
            return None
        constants = [dividend, step.constant]
        if not _merges(node, constants) or not is_moderate(step.numbers) or not step.numbers.all():
            return None
        quotient = np.asarray(dividend.const) / step.numbers
        if not is_moderate(quotient):
            return None
        return op.clone(node, [_stored(op, quotient, constants), step.source])


PASSES = [
    Pass(
        "fuse_mul_with_div",
        "Merge the constants of a MUL and the DIV after it: (x * a) / b, and a / (x * b).",
        MergePair(["MUL"], ["DIV"]),
        MergeIntoDividend,
    ),
    Pass(
        "merge_constants",
        "Shorten chains of ADD, SUB, MUL and DIV by constants, unless they overflow or cancel.",
        MergePair(SHIFTS, SHIFTS),
        MergePair(SCALES, ["MUL"]),
        MergePair(["DIV"], ["DIV"]),
        MergeTriple,
    ),
]
