"""Compares a requantizing rewrite's distance from the float reference with the original's."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circlepass.ir import Array
from circlepass.ops.quantization import QuantParams

SPREADS = (np.inf, 1 / 8, 1 / 32)
"""A tensor's numbers may fill its range or crowd around 0, and a rewrite must suit each case. These
are their deviations, as shares of the range."""

_OUTLIER, _SPIKE = 0.25, 8
"""An error is unusual past this share of the result's range, or this many times the typical one."""


class Bound(NamedTuple):
    """The limit is `factor` times the original's RMS error, plus `slack` times the deviation."""

    factor: float
    slack: float


NO_WORSE = Bound(1.05, 1e-5)
CLOSE = Bound(1.2, 5e-4)
_WHOLE_MODEL = Bound(1.25, 5e-3)
"""Verification accepts this. No one rewrite may use it up, since later operators magnify errors."""

_PEAK_FACTOR, _PEAK_SLACK = 3, 10
"""The largest error may be this many times the original's, plus this many times a bound's slack."""


def likelihoods(params: QuantParams, numbers: Array) -> Array:
    """Return a row of weights for each of SPREADS."""
    low, high = params.range
    weights = np.exp(-0.5 * (numbers / (high - low) / np.array(SPREADS)[:, None]) ** 2)
    return np.asarray(weights / weights.sum(1, keepdims=True))


class Accuracy:
    """Measures results against two ideals. A rule's bound applies to what the operators are meant
    to give, and the verifier's bound to the float reference."""

    def __init__(self, intended: Array, reference: Array, original: Array, weights: Array) -> None:
        self.original, self._weights = original, weights
        self._ideals = [
            (each, self._rms(original - each), self._rms(each - (weights @ each)[:, None]))
            for each in (intended, reference)
        ]
        errors = np.abs(original - intended)
        self._peak = errors.max()
        # A pole that the original rounds into would excuse any error at the other input values.
        spike = _SPIKE * np.sqrt(np.mean(errors**2))
        self._is_usual = errors <= min(_OUTLIER * np.ptp(intended), spike)
        self._usual_distance = self._rms((original - intended) * self._is_usual)

    def used(self, numbers: Array, bound: Bound) -> float:
        """Return the share of `bound` that these results use in the worst case, or infinity."""
        ideal, _, spread = self._ideals[0]
        # A mean over all elements would hide one wrong channel among many.
        highest = _PEAK_FACTOR * self._peak + _PEAK_SLACK * bound.slack * spread.max()
        if not np.abs(numbers - ideal).max() <= highest:
            return np.inf
        part = self._used(numbers, bound, *self._ideals[0])
        if part <= 1 and not self._is_usual.all():
            usual = np.where(self._is_usual, numbers, ideal)
            part = max(part, self._used(usual, bound, ideal, self._usual_distance, spread))
        is_within = part <= 1 and self._used(numbers, _WHOLE_MODEL, *self._ideals[1]) <= 1
        return part if is_within else np.inf

    def _used(self, numbers: Array, bound: Bound, ideal: Array, old: Array, spread: Array) -> float:
        room = bound.factor * old + bound.slack * spread
        return float((self._rms(numbers - ideal) / (room + 1e-300)).max())

    def _rms(self, errors: Array) -> Array:
        return np.asarray(np.sqrt((self._weights * errors**2).sum(1)))
