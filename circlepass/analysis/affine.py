"""Operators that scale or shift a tensor by a constant, and when they may be regrouped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from circlepass.analysis.failure import require
from circlepass.analysis.precision import RAW_UNIT, is_raw, require_precision
from circlepass.ir import Array, DType, Node, Value
from circlepass.ir.constants import dequantized, is_stored
from circlepass.ops import CLAMPS

SHIFTS = frozenset({"ADD", "SUB"})
SCALES = frozenset({"MUL", "DIV"})

MAX_SHIFT = 1024.0
"""A larger shift is a mask, or rounds on purpose as in (x + 2**23) - 2**23."""
_MAX_SCALE = 2.0**40
IMMODERATE = "a constant is so large or small that it would requantize"


@dataclass(frozen=True)
class AffineStep:
    """`node` adds a constant to `source` or multiplies it by one, in float32."""

    node: Node
    source: Value
    constant: Value

    @classmethod
    def of(cls, node: Node | None) -> AffineStep | None:
        if node is None or not (node.op in SHIFTS or node.op in SCALES):
            return None
        source, constant = node.inputs
        if source.is_const and node.op != "DIV":
            source, constant = constant, source
        if not constant.is_const or source.is_const or source.dtype is not DType.FLOAT32:
            return None
        is_usual = constant.size and (not node.activation or node.activation in CLAMPS)
        return cls(node, source, constant) if is_usual else None

    @property
    def is_shift(self) -> bool:
        return self.node.op in SHIFTS

    @property
    def negates(self) -> bool:
        return self.node.op == "SUB" and self.node.inputs[1] is self.source

    @property
    def _stored(self) -> Array | None:
        return self.constant.const

    @property
    def numbers(self) -> Array:
        """The addend or the factor, in float64."""
        numbers = np.asarray(self._stored, np.float64)
        if self.node.op == "DIV":
            with np.errstate(all="ignore"):
                return np.asarray(1 / numbers)
        return -numbers if self.node.op == "SUB" and not self.negates else numbers

    @property
    def number(self) -> float | None:
        """The addend or the factor, if it is the same for all elements."""
        return None if self.constant.scalar is None else float(self.numbers.item(0))

    def by_channel(self, axis: int | None, channels: int) -> Array | None:
        """One number for each channel, if they vary along no other axis and enlarge none.

        `axis` is counted from the back, and is None where the channels are not one axis.
        """
        before, after, shape = self.source.shape, self.node.output.shape, self.constant.dims
        if before is None or after != (1,) * (len(after or ()) - len(before)) + before:
            return None
        is_vector = axis is not None and -axis <= len(shape) and shape[axis] == self.constant.size
        if is_vector and self.constant.size == channels:
            return self.numbers.reshape(-1)
        return None if self.number is None else np.full(channels, self.number)

    def along_channels(self, axis: int | None, channels: int) -> Array | None:
        """Like `by_channel`, but a constant of the right size that does not fit is a near miss."""
        numbers = self.by_channel(axis, channels)
        is_near = numbers is None and self.constant.size in (1, channels)
        reason = "the constant broadcasts, or does not follow the channels"
        require(not is_near, reason, self.constant)
        return numbers

    @property
    def previous(self) -> AffineStep | None:
        """The step before, if it has no activation and serves only this one."""
        step = self.of(self.source.producer) if self.source.sole_user else None
        return None if step is None or step.node.activation else step


class QuantizedStep(AffineStep):
    """An affine step on quantized tensors. Its numbers are the de-quantized constant."""

    @classmethod
    def of(cls, node: Node | None) -> AffineStep | None:
        if node is None or node.op not in ("ADD", "MUL", "SUB"):
            return None
        source, constant = sorted(node.inputs, key=is_stored)
        is_quantized = all(each.is_quantized for each in (source, constant, node.output))
        if not is_quantized or is_stored(source) or not constant.size or constant.array is None:
            return None
        step = cls(node, source, constant)
        is_usual = not node.activation or node.activation in CLAMPS
        return step if is_usual and step._stored is not None else None

    @property
    def _stored(self) -> Array | None:
        return dequantized(self.constant.array, self.constant.quantization)

    @property
    def number(self) -> float | None:
        numbers = self.numbers
        return float(numbers.item(0)) if (numbers == numbers.item(0)).all() else None

    @property
    def previous(self) -> AffineStep | None:
        """The step before, also with an activation: every quantized result is clamped anyway."""
        return self.of(self.source.producer) if self.source.sole_user else None


def chain(node: Node, length: int, kind: type[AffineStep] = AffineStep) -> list[AffineStep]:
    """Up to `length` steps that end at `node`, in the order in which they run."""
    steps: list[AffineStep] = []
    step = kind.of(node)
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
        steps: Sequence[AffineStep],
        numbers: Sequence[Array] | None = None,
        bias: Array | None = None,
    ) -> Affine:
        """Merge the steps. Raise a MatchFailure where regrouping could overflow or lose digits.

        `numbers` stand in for the steps' own, and a layer has added `bias` before the first.
        """
        scale, shift = np.ones(()), np.zeros(()) if bias is None else bias
        result, size, terms = steps[-1].node.output, np.abs(shift), np.zeros(())
        for step, operand in zip(steps, numbers or [step.numbers for step in steps], strict=True):
            if step.negates:
                scale, shift = -scale, -shift
            terms = np.maximum(terms, np.abs(shift))  # The data may have cancelled it by now.
            if step.is_shift:
                fits = max(np.abs(shift).max(), np.abs(operand).max()) <= MAX_SHIFT
            else:
                fits = is_moderate(operand) and is_moderate(scale * operand)
            require(fits, IMMODERATE, result)
            if step.is_shift:
                shift = shift + operand
            else:
                scale, shift, terms = scale * operand, shift * operand, terms * np.abs(operand)
                size = np.zeros(())  # The bias is requantized, and may be a mean that cancels.
        require_precision(terms, result, np.minimum(size, np.abs(shift)))
        if steps[0].is_shift and steps[-1].is_shift and is_raw(steps[0].source):
            require_precision(terms, result, np.abs(steps[-1].numbers).max(), RAW_UNIT)
        return Affine(scale, shift)


def is_moderate(factors: Any) -> bool:
    """Whether these factors can be reordered without an overflow on the way."""
    return bool(1 / _MAX_SCALE <= np.abs(factors).max() <= _MAX_SCALE)
