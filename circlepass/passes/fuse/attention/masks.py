"""Leaves the cheapest exact form of each mask on the scores, and moves the rest onto the masks.

A row that is masked throughout decides what is allowed. Its result hangs on the very numbers
that the masks leave, so each change here keeps those, where real arithmetic would allow more.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from circlepass.analysis.algebra import expand
from circlepass.analysis.attention import (
    MASKING,
    Kind,
    ScoreStep,
    Softmax,
    comes_from_product,
    spanned_axes,
)
from circlepass.analysis.ranges import levels
from circlepass.ir import DType
from circlepass.ops import PRODUCTS, VIEWS
from circlepass.passes.fuse.attention.sharing import Change, built_once
from circlepass.patterns import Node, Patch, Value

_ABSORBING = 1e30
"""Adding this leaves nothing of a score."""
_LOWEST = float(np.finfo(np.float32).min)
_MAX_RANK = 5
"""The kernels of MINIMUM and SELECT_V2 take no higher rank."""


def mask_changes(softmax: Softmax) -> Iterator[Change]:
    steps = softmax.steps
    for first, second in itertools.pairwise(steps):
        if _is_selecting(first) and _is_selecting(second) and first.number == second.number:
            yield partial(_select_once, first, second)
    for index, step in enumerate(steps):
        if _is_selecting(step):
            yield partial(_clamp, step, _stay_above(step.number, softmax.scores, steps[:index]))
        if (choice := step.operand.made_by("SELECT_V2")) and step.kind is not Kind.SELECT:
            yield partial(_narrow, step, choice)
    for index, (first, second) in enumerate(itertools.pairwise(steps)):
        if _can_merge(steps[index - 1] if index else None, first, second):
            yield partial(_merge, first, second)
    last = next((step for step in reversed(steps) if step.kind is not Kind.VIEW), None)
    if last and last.kind is Kind.SHIFT and abs(last.number) < 1e-4:
        yield lambda op: op.replace(last.node.output, last.source)


def _is_selecting(step: ScoreStep) -> bool:
    is_mask = step.kind is Kind.SELECT and step.is_mask
    known = sum(size > 1 for size in step.node.output.dims)
    return is_mask and broadcasts_as_numpy(step.node) and spanned_axes(step.source) >= known


def _stay_above(fill: float, scores: Value, earlier: list[ScoreStep]) -> bool:
    """Whether no finite `scores` are below `fill` after the `earlier` steps."""
    if fill != _LOWEST:
        return fill == -math.inf
    if scores.producer is not None and not scores.made_by(*PRODUCTS, "TANH"):
        return False  # Something unknown may have masked them already, with -inf.
    return all(each.kind in (Kind.VIEW, Kind.SCALE) for each in earlier)


def broadcasts_as_numpy(select: Node) -> bool:
    """SELECT, unlike SELECT_V2, takes a condition of rank 1 as one for each row."""
    rank = select.output.rank
    is_plain = select.op == "SELECT_V2" or select.inputs[0].rank in (0, rank)
    return is_plain and rank is not None and rank <= _MAX_RANK


def _keeps_if_true(select: ScoreStep) -> bool:
    return select.node.inputs[1] is select.source


def _select_once(first: ScoreStep, second: ScoreStep, op: Patch) -> None:
    keeps = _keeps_if_true(first)
    if keeps == _keeps_if_true(second) and first.node.output.sole_user:
        both = built_once(
            op, "LOGICAL_AND" if keeps else "LOGICAL_OR", first.operand, second.operand
        )
        branches = (first.source, first.number)[:: 1 if keeps else -1]
        op.replace(second.node.output, op.SELECT_V2(both, *branches))


def _clamp(step: ScoreStep, stay_above: bool, op: Patch) -> None:
    """Clamp the scores between limits that are infinite where they are kept, and else the fill.

    Adding the mask instead would let the scores show in a row that is masked throughout.
    """
    condition, scores = step.operand, step.source
    if scores.static_shape == step.node.output.shape:
        condition = _narrowed(condition)
    op.stop_at(step.operand)

    def limits(where_kept: float) -> Value:
        numbers = (where_kept, step.number)[:: 1 if _keeps_if_true(step) else -1]
        return built_once(op, "SELECT_V2", condition, *numbers)

    if not stay_above:
        scores = op.MAXIMUM(scores, limits(-math.inf))
    op.replace(step.node.output, op.MINIMUM(scores, limits(math.inf)))


def _narrowed(condition: Value) -> Value:
    """Strip an `and true`, which exporters use to broadcast a condition."""
    if node := condition.made_by("LOGICAL_AND"):
        for kept, other in (node.inputs, node.inputs[::-1]):
            if other.scalar == 1:
                return kept
    return condition


def _narrow(step: ScoreStep, choice: Node, op: Patch) -> None:
    condition = _narrowed(choice.inputs[0])
    if condition is choice.inputs[0] or step.source.static_shape is None:
        return
    if spanned_axes(step.source) != spanned_axes(step.node.output):
        return
    op.stop_at(step.operand)
    mask = built_once(op, "SELECT_V2", condition, *choice.inputs[1:])
    result = op.call(step.node.op, step.source, mask)
    if result.shape == step.node.output.shape:
        op.replace(step.node.output, result)


def _can_merge(before: ScoreStep | None, first: ScoreStep, second: ScoreStep) -> bool:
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


def _hides_rounding(step: ScoreStep) -> bool:
    """Whether the mask is 0, or else so low that the order of the additions cannot show."""
    numbers = levels(step.operand)
    if numbers is None or numbers.ndim == 0:
        return False
    is_open = numbers == 0
    always_has_an_opening = step.operand.is_const and is_open.any(axis=-1).all()
    limit = MASKING if always_has_an_opening else _ABSORBING
    return bool((is_open | (numbers * step.number <= -limit)).all())


def _merge(first: ScoreStep, second: ScoreStep, op: Patch) -> None:
    if first.kind is Kind.CAP or first.number == second.number:
        kind = "MINIMUM" if first.kind is Kind.CAP else "ADD"
        mask = built_once(op, kind, first.operand, second.operand)
        op.replace(second.node.output, op.call(first.node.op, first.source, mask))
    else:
        added, subtracted = sorted((first, second), key=lambda step: -step.number)
        mask = built_once(op, "SUB", added.operand, subtracted.operand)
        op.replace(second.node.output, op.ADD(first.source, mask))
