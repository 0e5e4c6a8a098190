"""softmax(x * scale + mask) in its fastest form. Neither format has one operator for it.

SOFTMAX's own `beta` could hold the scale, but XNNPACK takes only a beta of 1.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np

from circlepass.analysis.attention import Kind, ScoreStep, read_softmax
from circlepass.analysis.ranges import levels
from circlepass.ops import SELECTS, ShapeError
from circlepass.passes.fuse.attention.masks import broadcasts_as_numpy, mask_changes
from circlepass.passes.fuse.attention.scales import scale_changes
from circlepass.passes.fuse.attention.sharing import built_once
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, ops, require
from circlepass.rewrite import MatchFailure, Numbers, Pass, Rule, Stage
from circlepass.rewrite.guards.float16 import LARGEST, may_run_in_float16
from circlepass.rewrite.patch import Context
from circlepass.rewrite.rule import as_miss


class ScaledMaskedSoftmax(Rule):
    """Each change keeps the value that it replaces, so they can be made one at a time."""

    roots = ("SOFTMAX",)
    stage = Stage.RECOGNISE
    numbers = Numbers.EXACT  # The scores are float32, but SHAPE may read them.

    def patches(self, context: Context, node: Node) -> Iterator[Patch | MatchFailure]:
        softmax = read_softmax(node)
        if softmax is None:
            return
        if softmax.is_masked:
            marker = Patch(context, node)
            marker.found("masked_softmax")
            yield marker
        for change in chain(scale_changes(softmax), mask_changes(softmax)):
            op = Patch(context, node)
            try:
                change(op)
                yield op
            except (MatchFailure, ShapeError) as error:
                yield as_miss(error)


class ZeroedProbabilities(Pattern):
    """select(keep, softmax(...), 0) as a product, if the SOFTMAX cannot give NaN."""

    stage = Stage.SIMPLIFY

    def pattern(self, keep: Expr, shares: Expr) -> Expr:
        return ops(*SELECTS)(keep, shares, 0) | ops(*SELECTS)(keep, 0, shares)

    def replacement(self, op: Patch, keep: Value, shares: Value) -> Value | None:
        softmax = read_softmax(shares.producer)
        if softmax is None or not softmax.is_masked or not broadcasts_as_numpy(op.root):
            return None
        *earlier, last = softmax.steps  # A further mask or scale may overflow.
        is_safe = last.is_mask and not any(step.is_mask for step in earlier)
        lowest = -LARGEST if may_run_in_float16(op.context.target) else -np.inf
        is_safe = is_safe and all(_stays_above(step, lowest) for step in softmax.steps)
        require(is_safe, "it may hide a NaN", shares)
        factors = (1.0, 0.0) if op.root.inputs[1] is shares else (0.0, 1.0)
        return op.MUL(shares, built_once(op, "SELECT_V2", keep, *factors))


def _stays_above(step: ScoreStep, lowest: float) -> bool:
    if step.kind is Kind.FLOOR:
        return True
    numbers = np.array(step.number) if step.kind is Kind.SELECT else levels(step.operand)
    if numbers is None:
        return not step.operand
    return bool((numbers * (step.number if step.operand else 1) > lowest).all())


PASSES = [
    Pass(
        "fuse_scaled_masked_softmax",
        "Fold the scale before a SOFTMAX into the query weights, compute each mask once for all "
        "layers, and apply it exactly with operators that XNNPACK has.",
        ScaledMaskedSoftmax,
        ZeroedProbabilities,
    )
]
