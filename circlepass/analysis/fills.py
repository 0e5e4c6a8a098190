"""The large constants with which masks push scores out of a SOFTMAX."""

from __future__ import annotations

import numpy as np

from circlepass.analysis.attention import Kind, ScoreStep, Softmax, comes_from_product
from circlepass.analysis.ranges import levels
from circlepass.ir import DType, Value
from circlepass.ops import SELECTS, VIEWS, names

SMALLEST_FILL = 100.0
"""This is Swin's fill. What a model has learnt to add to its scores is far less."""

_MOVES = VIEWS | names("BROADCAST_TO SLICE STRIDED_SLICE TILE TRANSPOSE")
_DEPTH = 8


def filling_steps(softmax: Softmax) -> list[tuple[ScoreStep, float]]:
    """Each step that brings a fill, and the factor that its result gets on the way to the EXP."""
    found, gain = [], float(softmax.node.option("beta"))
    for step in reversed(softmax.steps):
        if step.node.output.sole_user is None or gain <= 0:
            break
        if step.kind is Kind.SCALE:
            gain *= step.number
        elif _fills(step, SMALLEST_FILL / gain):
            found.append((step, gain))
    return found


def _fills(step: ScoreStep, least: float) -> bool:
    if step.kind is Kind.BIAS:
        return not comes_from_product(step.operand) and holds_fill(step.operand, least)
    if step.kind is Kind.SHIFT:
        return abs(step.number) >= least
    if step.kind is Kind.SELECT:
        return step.number <= -least
    numbers = levels(step.operand) if step.kind in (Kind.CAP, Kind.FLOOR) else None
    if numbers is None or not (numbers <= -least).any():
        return False
    return bool(((np.abs(numbers) if step.kind is Kind.CAP else -numbers) >= least).all())


def holds_fill(value: Value, least: float, depth: int = _DEPTH) -> bool:
    """Whether a constant of at least this size is moved, added or multiplied into `value`."""
    if value.dtype is not DType.FLOAT32:
        return False
    if value.is_const:
        return bool((np.abs(np.asarray(value.const)) >= least).any())
    node = value.made_by("ADD", "MUL", "SUB", *SELECTS, *_MOVES)
    if node is None or node.activation or not depth:
        return False
    return any(holds_fill(each, least, depth - 1) for each in node.inputs)
