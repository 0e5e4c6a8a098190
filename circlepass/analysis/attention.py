"""Reads a SOFTMAX as scores and the steps that scale and mask them, and as whole attention."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile

from circlepass.ir import ABSENT, DYNAMIC, DType, Node, Value
from circlepass.ops import PRODUCTS, SELECTS, VIEWS

MASKING = 9e3
"""A score that is lowered by this much is masked out. Exporters use 1e4 or more."""


_MAX_STEPS = 12
_ARITHMETIC = ("ADD", "DIV", "MAXIMUM", "MINIMUM", "MUL", "SUB")
_ON_THE_WAY = VIEWS | {*_ARITHMETIC, "TANH", "TRANSPOSE", *SELECTS}


class Kind(Enum):
    """What a step makes of the scores `s`."""

    VIEW = auto()
    """The same elements under another shape, or transposed."""
    SCALE = auto()
    """s * number"""
    SHIFT = auto()
    """s + number"""
    BIAS = auto()
    """s + number * operand, where the number is 1 or -1"""
    GATE = auto()
    """s * operand"""
    SELECT = auto()
    """s or else the number, as the operand says"""
    CAP = auto()
    """minimum(s, operand)"""
    FLOOR = auto()
    """maximum(s, operand)"""


@dataclass(frozen=True)
class ScoreStep:
    kind: Kind
    node: Node
    source: Value
    """The scores that go in."""
    operand: Value = ABSENT
    number: float = 1.0

    @property
    def is_mask(self) -> bool:
        if self.kind is Kind.SELECT:
            return self.number <= -MASKING
        if self.kind not in (Kind.BIAS, Kind.CAP):
            return False
        numbers = self.operand.const
        if numbers is None:
            return not comes_from_product(self.operand)
        return bool((numbers * self.number <= -MASKING).any())


@dataclass(frozen=True)
class Softmax:
    node: Node
    steps: list[ScoreStep]
    """The steps in order, from the scores to the SOFTMAX."""

    @property
    def scores(self) -> Value:
        return self.steps[0].source if self.steps else self.node.inputs[0]

    @property
    def is_masked(self) -> bool:
        return any(step.is_mask for step in self.steps)

    @property
    def unmasked_steps(self) -> list[ScoreStep]:
        """The first steps, which only scale and move the scores."""
        return [*takewhile(lambda step: step.kind in (Kind.VIEW, Kind.SCALE), self.steps)]


@dataclass(frozen=True)
class Attention:
    """softmax(query @ key * scale + mask) @ value, with any batch dimensions."""

    query: Value
    """[..., queries, depth]"""
    key: Value
    """[..., keys, depth], or [..., depth, keys] if `key_is_transposed`."""
    key_is_transposed: bool
    value: Value
    """[..., keys, depth]"""
    mask: Value | None
    scale: float
    softmax: Softmax
    output: Value


def read_softmax(node: Node | None) -> Softmax | None:
    """Read any float SOFTMAX, masked or not. Inner values may have other users."""
    if node is None or node.op != "SOFTMAX" or node.output.dtype is not DType.FLOAT32:
        return None
    steps: list[ScoreStep] = []
    value = node.inputs[0]
    while len(steps) < _MAX_STEPS and (step := read_step(value)):
        steps.append(step)
        value = step.source
    return Softmax(node, steps[::-1])


def read_attention(node: Node) -> Attention | None:
    """The attention that ends in this BATCH_MATMUL, if it has at most one mask, an added one."""
    if node.op != "BATCH_MATMUL" or node.option("adj_x") or node.option("adj_y"):
        return None
    softmax = read_softmax(unbatched(node.inputs[0]).producer)
    first = softmax.scores.made_by("BATCH_MATMUL") if softmax else None
    if softmax is None or first is None or first.option("adj_x"):
        return None
    mask, scale = None, math.prod(s.number for s in softmax.unmasked_steps)
    for index, step in enumerate(softmax.steps):
        if step.kind is Kind.BIAS and step.number == 1 and mask is None:
            mask = step.operand
        elif not (
            (step.kind is Kind.VIEW and only_rebatches(step.node))
            or (step.kind is Kind.SCALE and index < len(softmax.unmasked_steps))
            or (step.kind is Kind.SHIFT and abs(step.number) < 1e-6)
        ):
            return None
    if softmax.node.option("beta") != 1:
        return None
    query, key, value = map(unbatched, (*first.inputs, node.inputs[1]))
    is_transposed = not first.option("adj_y")
    return Attention(query, key, is_transposed, value, mask, scale, softmax, node.output)


def read_step(value: Value) -> ScoreStep | None:
    """The step that computes `value` from earlier scores."""
    node = value.producer
    if node is None or node.activation or value.dtype is not DType.FLOAT32:
        return None
    if node.op in VIEWS or node.op == "TRANSPOSE":
        return ScoreStep(Kind.VIEW, node, node.inputs[0])
    if node.op in SELECTS:
        condition, *branches = node.inputs
        for scores, other in (branches, branches[::-1]):
            if not scores.is_const and (fill := other.scalar) is not None:
                return ScoreStep(Kind.SELECT, node, scores, condition, fill)
    elif node.op in _ARITHMETIC:
        return _read_arithmetic(node)
    return None


def _read_arithmetic(node: Node) -> ScoreStep | None:
    scores, operand = node.inputs
    if _likeness(operand) > _likeness(scores):
        if node.op in ("SUB", "DIV"):
            return None
        scores, operand = operand, scores
    if scores.is_const or scores is operand:
        return None
    number, sign = operand.scalar, -1.0 if node.op == "SUB" else 1.0
    if node.op in ("MAXIMUM", "MINIMUM"):
        return ScoreStep(Kind.CAP if node.op == "MINIMUM" else Kind.FLOOR, node, scores, operand)
    if node.op in ("ADD", "SUB"):
        if number is None:
            return ScoreStep(Kind.BIAS, node, scores, operand, sign)
        return ScoreStep(Kind.SHIFT, node, scores, number=sign * number)
    if number and math.isfinite(number):
        factor = number if node.op == "MUL" else 1 / number
        return ScoreStep(Kind.SCALE, node, scores, number=factor)
    return ScoreStep(Kind.GATE, node, scores, operand) if node.op == "MUL" else None


def _likeness(value: Value) -> tuple[bool, bool, int, bool]:
    """Rank an operand by how much it looks like scores. A mask is broadcast, so it is smaller."""
    if value.is_const:
        return False, False, 0, False
    origins = _origins(value)
    is_converted = any(each.dtype is not DType.FLOAT32 for each in origins)
    is_product = any(each.made_by(*PRODUCTS) for each in origins)
    return True, is_product, spanned_axes(value), not is_converted


def spanned_axes(value: Value) -> int:
    return sum(size != 1 for size in value.dims)


def comes_from_product(value: Value) -> bool:
    return any(each.made_by(*PRODUCTS, "CONV_2D") for each in _origins(value))


def _origins(value: Value) -> list[Value]:
    """The nearest values upstream that no step computes."""
    found, pending = [], [value]
    for _ in range(3 * _MAX_STEPS):
        if not pending:
            break
        value = pending.pop(0)
        node = value.made_by("CAST", *_ON_THE_WAY)
        if node is None:
            found.append(value)
            continue
        moves = node.op in VIEWS or node.op == "TRANSPOSE"
        data = node.inputs[:1] if moves else node.inputs[node.op in SELECTS :]
        pending += [each for each in data if not each.is_const] or node.inputs[:1]
    return found


def only_rebatches(node: Node) -> bool:
    """Whether `node` is a view that keeps the last two dimensions, so each matrix as it is."""
    if node.op not in VIEWS:
        return False
    before, after = node.inputs[0].dims[-2:], node.output.dims[-2:]
    return before == after and len(before) == 2 and DYNAMIC not in before


def unbatched(value: Value) -> Value:
    """The same stack of matrices, before any RESHAPE of its batch dimensions."""
    while value.producer is not None and only_rebatches(value.producer):
        value = value.producer.inputs[0]
    return value
