"""Leaves one cheap operator for each mask on the scores, and moves the rest onto the masks.

A row that is masked throughout decides what is allowed. Its result hangs on the very numbers
that the masks leave, so each change here keeps those, where real arithmetic would allow more.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from circlepass.graph import Array, DType, Node, Value
from circlepass.graph.operators import VIEWS
from circlepass.match import expand
from circlepass.passes.attention.recognise import (
    MASKING,
    PRODUCTS,
    SELECTS,
    Kind,
    Softmax,
    Step,
    comes_from_product,
    spanned_axes,
)
from circlepass.passes.attention.sharing import Change, shared
from circlepass.rewrite import Patch

_ABSORBING = 1e30
"""Adding this leaves nothing of a score."""
_MAX_RANK = 5
"""Of the kernels of MINIMUM and SELECT_V2."""


def mask_changes(softmax: Softmax) -> Iterator[Change]:
    steps = softmax.steps
    for index, step in enumerate(steps):
        if step.kind is Kind.SELECT and _is_cap(step, softmax.scores, steps[:index]):
            yield partial(_cap, step=step)
        choice = step.operand.made_by("SELECT_V2")
        if choice and _narrowed(choice.inputs[0]) is not choice.inputs[0] and _spans_result(step):
            yield partial(_narrow, step=step, choice=choice)
    for index, (first, second) in enumerate(itertools.pairwise(steps)):
        if _can_merge(steps[index - 1] if index else None, first, second):
            yield partial(_merge, first=first, second=second)
    if (last := _last_arithmetic(steps)) and last.kind is Kind.SHIFT and abs(last.number) < 1e-4:
        yield lambda op: op.replace(last.node.output, last.source)


def _last_arithmetic(steps: list[Step]) -> Step | None:
    return next((step for step in reversed(steps) if step.kind is not Kind.VIEW), None)


def _is_cap(step: Step, scores: Value, earlier: list[Step]) -> bool:
    """Whether `select(keep, s, fill)` is `minimum(s, select(keep, inf, fill))`: s >= fill.

    Adding the mask instead would let the scores show in a row that is masked throughout.
    """
    if not step.is_mask or not broadcasts_as_numpy(step.node) or not _spans_result(step):
        return False
    if step.number == -math.inf:
        return True
    if scores.producer is not None and not scores.made_by(*PRODUCTS, "TANH"):
        return False  # Something unknown may have masked them already, and deeper.
    lowest = 0.0
    for each in earlier:
        if each.kind is Kind.VIEW or (each.kind in (Kind.SCALE, Kind.SHIFT) and not lowest):
            if abs(each.number) >= MASKING:
                return False
            continue
        numbers = levels(each.operand)
        if numbers is None or each.kind not in (Kind.BIAS, Kind.CAP):
            return False
        low = float((numbers * each.number).min(initial=0))
        # An added mask leaves the scores on both sides of its number, unless it absorbs them.
        added = low if low <= -_ABSORBING else 2 * low
        lowest = min(lowest, low) if each.kind is Kind.CAP else lowest + added
    return lowest >= step.number


def broadcasts_as_numpy(select: Node) -> bool:
    """SELECT, unlike SELECT_V2, takes a condition of rank 1 as one for each row."""
    rank = select.output.rank
    is_plain = select.op == "SELECT_V2" or select.inputs[0].rank in (0, rank)
    return is_plain and rank is not None and rank <= _MAX_RANK


def _spans_result(step: Step) -> bool:
    return spanned_axes(step.source) == spanned_axes(step.node.output)


def _cap(op: Patch, step: Step) -> None:
    limits = (math.inf, step.number)[:: 1 if step.node.inputs[1] is step.source else -1]
    condition = step.operand
    if step.source.static_shape == step.node.output.shape:
        condition = _narrowed(condition)
    op.stop_at(step.operand)
    mask = shared(op, "SELECT_V2", condition, *limits)
    op.replace(step.node.output, op.MINIMUM(step.source, mask))


def _narrowed(condition: Value) -> Value:
    """Without an `and true`, which exporters use to broadcast it."""
    if node := condition.made_by("LOGICAL_AND"):
        for kept, other in (node.inputs, node.inputs[::-1]):
            if other.scalar == 1:
                return kept
    return condition


def _narrow(op: Patch, step: Step, choice: Node) -> None:
    if step.source.static_shape is None or step.kind is Kind.SELECT:
        return
    op.stop_at(step.operand)
    mask = shared(op, "SELECT_V2", _narrowed(choice.inputs[0]), *choice.inputs[1:])
    result = op.call(step.node.op, step.source, mask)
    if result.shape == step.node.output.shape:
        op.replace(step.node.output, result)


def _can_merge(before: Step | None, first: Step, second: Step) -> bool:
    if first.kind is not second.kind or first.kind not in (Kind.BIAS, Kind.CAP):
        return False
    if spanned_axes(first.source) != spanned_axes(second.node.output):
        return False
    if comes_from_product(first.operand) or comes_from_product(second.operand):
        return False
    if first.kind is Kind.CAP:
        return True
    if before is not None and before.kind is Kind.GATE and _excludes(before.operand, first.operand):
        return True
    return _hides_rounding(first) or _hides_rounding(second)


def _excludes(gate: Value, bias: Value) -> bool:
    """Whether one of the two is zero everywhere, as in `s * t - (1 - t) * 1e4`."""
    if gate.is_const and bias.is_const:
        return not np.logical_and(np.asarray(gate.const), np.asarray(bias.const)).any()
    flags = gate
    while node := flags.made_by("CAST", *VIEWS):
        flags = node.inputs[0]
    form = expand(bias, lambda v: v is gate or bool(v.producer and v.producer.activation))
    if flags.dtype is not DType.BOOL or form is None or len(form.terms) != 2:
        return False
    return form.coefficient(gate) == -form.coefficient() != 0


def _hides_rounding(step: Step) -> bool:
    """Whether the mask is 0, or else so low that the order of the additions cannot show."""
    numbers = levels(step.operand)
    if numbers is None or numbers.ndim == 0:
        return False
    is_open = numbers == 0
    always_has_an_opening = step.operand.is_const and is_open.any(axis=-1).all()
    limit = MASKING if always_has_an_opening else _ABSORBING
    return bool((is_open | (numbers * step.number <= -limit)).all())


def levels(mask: Value) -> Array | None:
    """All the numbers that `mask` can hold, where constants tell."""
    if choice := mask.made_by(*SELECTS):
        numbers = [each.scalar for each in choice.inputs[1:]]
        return None if None in numbers else np.array(numbers)
    return mask.const


def _merge(op: Patch, first: Step, second: Step) -> None:
    if first.kind is Kind.CAP or first.number == second.number:
        kind = "MINIMUM" if first.kind is Kind.CAP else "ADD"
        mask = shared(op, kind, first.operand, second.operand)
        op.replace(second.node.output, op.call(first.node.op, first.source, mask))
    else:
        added, subtracted = sorted((first, second), key=lambda step: -step.number)
        mask = shared(op, "SUB", added.operand, subtracted.operand)
        op.replace(second.node.output, op.ADD(first.source, mask))
