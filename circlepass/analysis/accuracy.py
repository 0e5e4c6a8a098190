"""How far a form that rounds anew is from the float twin, against how far the original was."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circlepass.ir import Array
from circlepass.ops.codes import Coding

SPREADS = (np.inf, 1 / 8, 1 / 32)
"""A tensor's numbers may fill its range or crowd around 0, and a form has to do for each case.
These are their deviations, as parts of the range."""

_OUTLIER, _SPIKE = 0.25, 8
"""An error is unusual past this part of the result's range, or so many times the typical one."""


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
        self._weights = weights
        self._ideals = [
            (each, self._rms(original - each), self._rms(each - (weights @ each)[:, None]))
            for each in (intended, twin)
        ]
        # A pole that the original rounds into would excuse any error at the other codes.
        errors = np.abs(original - intended)
        spike = _SPIKE * np.sqrt(np.mean(errors**2))
        self._is_usual = errors <= min(_OUTLIER * np.ptp(intended), spike)
        self._usual_distance = self._rms((original - intended) * self._is_usual)

    def used(self, numbers: Array, bound: Bound) -> float:
        """The part of `bound` that these results take up, in the worst case, or infinity."""
        part = self._used(numbers, bound, *self._ideals[0])
        if part <= 1 and not self._is_usual.all():
            ideal, _, spread = self._ideals[0]
            usual = np.where(self._is_usual, numbers, ideal)
            part = max(part, self._used(usual, bound, ideal, self._usual_distance, spread))
        return part if part <= 1 and self._used(numbers, ALLOWED, *self._ideals[1]) <= 1 else np.inf

    def _used(self, numbers: Array, bound: Bound, ideal: Array, old: Array, spread: Array) -> float:
        room = bound.factor * old + bound.slack * spread
        return float((self._rms(numbers - ideal) / (room + 1e-300)).max())

    def _rms(self, errors: Array) -> Array:
        return np.asarray(np.sqrt((self._weights * errors**2).sum(1)))
