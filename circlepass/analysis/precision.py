"""The one bound on the digits that regrouping a sum may lose.

In (x - mean) / deviation the data cancels the mean exactly. Once the mean is multiplied out or
added to another constant, it is rounded first, and that error stays in a result that is far
smaller. Every fold that regroups states the size of such terms here.
"""

from __future__ import annotations

from itertools import islice

import numpy as np
from numpy.typing import ArrayLike

from circlepass.analysis.failure import MatchFailure
from circlepass.ir import Value
from circlepass.ops import MOVEMENT, data_position, names

MAX_LOSS = 64.0
"""Six of float32's 24 bits, which leaves an error of 4e-6."""
RAW_UNIT = 1 / 8
"""For the shift of a value that `is_raw`: the error is then below 5e-7."""
_HORIZON = 12
_TINY = 1e-30
_PASSING = MOVEMENT | names("ABS ADD DIV MAXIMUM MINIMUM MUL NEG RELU RELU6 SUB")


def loss(terms: ArrayLike, result: Value, size: ArrayLike = 0.0, unit: float = 1.0) -> float:
    """How many times the `terms` that go into `result` can exceed what is left of them.

    That is taken to be `unit` after the scales that follow, or a `size` that rounds it anyway.
    """
    with np.errstate(all="ignore"):
        ratios = np.abs(terms) / np.maximum(np.abs(size), max(unit / _gain_after(result), _TINY))
    return float(np.max(ratios, initial=0))


def require_precision(
    terms: ArrayLike, result: Value, size: ArrayLike = 0.0, unit: float = 1.0
) -> None:
    if not (found := loss(terms, result, size, unit)) <= MAX_LOSS:
        reason = f"this would lose digits: terms {found:.3g} times the result may cancel"
        raise MatchFailure(reason, result)


def is_raw(value: Value) -> bool:
    """Whether it is an input that no arithmetic has rounded, so that a shift can cancel exactly."""
    while node := value.made_by("CAST", *MOVEMENT):
        value = node.inputs[data_position(node.op)]
    return value.is_input


def _gain_after(value: Value) -> float:
    """The largest product of the constant factors shortly after `value`, or 1."""
    gains = [(value, 1.0)]
    for operand, gain in islice(gains, _HORIZON):
        for user in islice(operand.users, _HORIZON):
            if user.op not in _PASSING:
                continue
            factor = 1.0
            if user.op in ("DIV", "MUL"):
                other = user.inputs[user.inputs[0] is operand]
                if not other.is_const or (user.op == "DIV" and other is user.inputs[0]):
                    continue
                numbers = np.abs(np.asarray(other.const, np.float64))
                factor = float((numbers if user.op == "MUL" else 1 / numbers).max(initial=0))
            gains.append((user.output, gain * factor))
    return max(gain for _, gain in gains)
