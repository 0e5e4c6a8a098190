"""How far a form that rounds anew is from the float twin, against how far the original was."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circlepass.ir import Array
from circlepass.ops.codes import Coding

SPREADS = (np.inf, 1 / 8, 1 / 32)
"""A tensor's numbers may fill its range or crowd around 0, and a form has to do for each case.
These are their deviations, as parts of the range."""


class Bound(NamedTuple):
    """`factor` times the original's RMS distance, plus `slack` times the twin's own deviation."""

    factor: float
    slack: float


NO_WORSE = Bound(1.05, 1e-5)
CLOSE = Bound(1.2, 5e-4)
ALLOWED = Bound(1.25, 5e-3)
"""What verification accepts of a whole model, and so the last resort for one rewrite."""


def likelihoods(coding: Coding, numbers: Array) -> Array:
    """A row of weights for each of SPREADS."""
    low, high = coding.range
    weights = np.exp(-0.5 * (numbers / (high - low) / np.array(SPREADS)[:, None]) ** 2)
    return np.asarray(weights / weights.sum(1, keepdims=True))


class Accuracy:
    """A bound holds against what the operators are meant to give, and ALLOWED against the twin."""

    def __init__(self, intended: Array, twin: Array, original: Array, weights: Array) -> None:
        self._intended, self._twin, self._original, self._weights = (
            intended,
            twin,
            original,
            weights,
        )

    def used(self, numbers: Array, bound: Bound) -> float:
        """The part of `bound` that these results take up, in the worst case."""
        part = self._used(numbers, self._intended, bound)
        return part if self._used(numbers, self._twin, ALLOWED) <= 1 else np.inf

    def _used(self, numbers: Array, ideal: Array, bound: Bound) -> float:
        def rms(errors: Array) -> Array:
            return np.asarray(np.sqrt((self._weights * errors**2).sum(1)))

        deviations = rms(ideal - (self._weights @ ideal)[:, None])
        room = bound.factor * rms(self._original - ideal) + bound.slack * deviations
        return float((rms(numbers - ideal) / (room + 1e-300)).max())
