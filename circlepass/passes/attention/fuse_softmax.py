"""softmax(x * scale + mask) in its fastest form. Neither format has one operator for it.

SOFTMAX's own `beta` could hold the scale, but XNNPACK takes only a beta of 1.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np

from circlepass.analysis.attention import SELECTS, Kind, Step, read_softmax, read_step
from circlepass.analysis.ranges import levels
from circlepass.ir import Node, Value
from circlepass.ops import ShapeError
from circlepass.passes.attention.masks import broadcasts_as_numpy, mask_changes
from circlepass.passes.attention.scales import scale_changes
from circlepass.passes.attention.sharing import shared
from circlepass.rewrite import MatchFailure, Numbers, Pass, Patch, Rule, Stage
from circlepass.rewrite.patch import Context
from circlepass.rewrite.rule import as_miss


class ScaledMaskedSoftmax(Rule):
    """Each change keeps the value that it replaces, so they can be made one at a time."""

    roots = ("SOFTMAX",)
    stage = Stage.RECOGNISE
    numbers = Numbers.EXACT  # The scores are float32, but SHAPE may read them.
    spends = True

    def patches(self, context: Context, node: Node) -> Iterator[Patch | MatchFailure]:
        softmax = read_softmax(node)
        if softmax is None:
            return
        is_masked = softmax.is_masked

        def new_patch() -> Patch:
            op = Patch(context, node)
            if is_masked:
                op.found("masked_softmax")
            return op

        yield new_patch()
        for change in chain(scale_changes(softmax), mask_changes(softmax)):
            op = new_patch()
            try:
                change(op)
            except (MatchFailure, ShapeError) as error:
                yield as_miss(error)
            else:
                if op.replacements:
                    yield op


class ZeroedProbabilities(Rule):
    """select(keep, softmax(...), 0) as a product, if the SOFTMAX cannot give NaN."""

    roots = SELECTS
    spends = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        step = read_step(node.output)
        if step is None or step.number != 0 or not broadcasts_as_numpy(node):
            return None
        softmax = read_softmax(step.source.producer) if step.source.producer else None
        if softmax is None or not softmax.is_masked or not all(map(_is_finite, softmax.steps)):
            return None
        if sum(each.is_mask for each in softmax.steps) > 1 or not softmax.steps[-1].is_mask:
            return None  # A further mask or scale may overflow.
        factors = (1.0, 0.0)[:: 1 if node.inputs[1] is step.source else -1]
        return op.MUL(step.source, shared(op, "SELECT_V2", step.operand, *factors))


def _is_finite(step: Step) -> bool:
    if step.kind is Kind.FLOOR:
        return True
    numbers = np.array(step.number) if step.kind is Kind.SELECT else levels(step.operand)
    if numbers is None:
        return not step.operand
    return bool((numbers * (step.number if step.operand else 1) > -np.inf).all())


PASSES = [
    Pass(
        "fuse_scaled_masked_softmax",
        "Fold the scale before a SOFTMAX into the query weights, compute each mask once for all "
        "layers, and apply it exactly with operators that XNNPACK has.",
        ScaledMaskedSoftmax,
        ZeroedProbabilities,
    )
]
