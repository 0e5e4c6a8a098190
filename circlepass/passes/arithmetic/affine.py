"""Operators that scale or shift a tensor by a constant, and when they may be regrouped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from circlepass.graph import Array, DType, Node, Value
from circlepass.graph.operators import CLAMPS
from circlepass.rewrite import Patch

SHIFTS = frozenset({"ADD", "SUB"})
SCALES = frozenset({"MUL", "DIV"})

MILD_SHIFT = 16.0
"""The largest shift that a scale is distributed over. The data may cancel it, and lose 4 bits."""
MAX_SHIFT = 1024.0
"""A larger one is a mask, or rounds on purpose as in (x + 2**23) - 2**23."""
_MAX_CANCELLATION = 64.0
_MAX_SCALE = 2.0**40


@dataclass(frozen=True)
class Step:
    """`node` adds a constant to `source` or multiplies it by one, in float32."""

    node: Node
    source: Value
    constant: Value

    @staticmethod
    def of(node: Node | None) -> Step | None:
        if node is None or not (node.op in SHIFTS or node.op in SCALES):
            return None
        source, constant = node.inputs
        if source.is_const and node.op != "DIV":
            source, constant = constant, source
        if not constant.is_const or source.is_const or source.dtype is not DType.FLOAT32:
            return None
        is_usual = constant.size and (not node.activation or node.activation in CLAMPS)
        return Step(node, source, constant) if is_usual else None

    @property
    def is_shift(self) -> bool:
        return self.node.op in SHIFTS

    @property
    def negates(self) -> bool:
        return self.node.op == "SUB" and self.node.inputs[1] is self.source

    @property
    def numbers(self) -> Array:
        """The addend or the factor, in float64."""
        numbers = np.asarray(self.constant.const, np.float64)
        if self.node.op == "DIV":
            with np.errstate(all="ignore"):
                return np.asarray(1 / numbers)
        return -numbers if self.node.op == "SUB" and not self.negates else numbers

    @property
    def previous(self) -> Step | None:
        """The step before, if it has no activation and serves only this one."""
        step = Step.of(self.source.producer) if self.source.sole_user else None
        return None if step is None or step.node.activation else step


def chain(node: Node, length: int) -> list[Step]:
    """Up to `length` steps that end at `node`, in the order in which they run."""
    steps: list[Step] = []
    step = Step.of(node)
    while step is not None and len(steps) < length:
        steps.insert(0, step)
        step = step.previous
    return steps


@dataclass(frozen=True)
class Affine:
    """x * scale + shift."""

    scale: Array
    shift: Array

    @staticmethod
    def of(
        steps: Sequence[Step], numbers: Sequence[Array] | None = None, shift: Array | None = None
    ) -> Affine | None:
        """The steps in one, or None where regrouping could overflow or lose digits.

        `numbers` stand in for the steps' own, and `shift` is added before the first.
        """
        scale, shift = np.ones(()), np.zeros(()) if shift is None else shift
        for step, operand in zip(steps, numbers or [step.numbers for step in steps], strict=True):
            if step.negates:
                scale, shift = -scale, -shift
            if step.is_shift and adds_safely(shift, operand):
                shift = shift + operand
            elif not step.is_shift and is_moderate(operand) and is_moderate(scale * operand):
                scale, shift = scale * operand, shift * operand
            else:
                return None
        return Affine(scale, shift)


def is_moderate(factors: Array) -> bool:
    return bool(1 / _MAX_SCALE <= np.abs(factors).max() <= _MAX_SCALE)


def adds_safely(first: Array, second: Array) -> bool:
    """Whether adding their sum rounds about as adding one after the other does."""
    larger = np.maximum(np.abs(first), np.abs(second))
    return bool(
        larger.max() <= MAX_SHIFT
        and (larger <= _MAX_CANCELLATION * np.maximum(np.abs(first + second), 1)).all()
    )


def activated(op: Patch, value: Value, activation: int) -> Value:
    """`value` after a fused activation, none or one of CLAMPS, as an operator of its own."""
    names = [clamp.name for clamp in CLAMPS if clamp == activation]
    return op.call(names[0], value) if names else value
