"""The sizes against which a difference in one output is measured: the tensor's, and a channel's."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import cached_property, reduce
from statistics import median

import numpy as np

from circlepass.ir import Array
from circlepass.runtime.trials import Trial
from circlepass.verify.metrics.closeness import channel_axes, typical_size

_LEAST_SHARE = 1 / 16
"""A channel counts as at least this share of its tensor's size, or of 1. In the flat tail of an
activation, every formula is only as exact as it is elsewhere."""
_FEWEST_ELEMENTS = 4
"""A channel needs this many nonzero elements to show that it is not small by chance."""


class Magnitudes:
    def __init__(self, results: Mapping[Trial, Array]) -> None:
        self._results = results
        self._own = {trial: typical_size(each) for trial, each in results.items()}
        self._usual = median([each for each in self._own.values() if each] or [0.0])
        self.least_share = _LEAST_SHARE / max(self._usual, 1.0)

    def of_tensor(self, trial: Trial) -> float:
        """Return the typical size, or that of most trials: one trial may hold only rounding."""
        return max(self._usual, self._own[trial])

    def of_channels(self, trial: Trial) -> Array:
        """Return for each element the size of its smallest channel, along any axis."""
        shares = (self._shares[key] for key in channel_axes(self._results[trial].shape))
        return np.asarray(reduce(np.minimum, shares, np.ones(())) * self.of_tensor(trial))

    @cached_property
    def _shares(self) -> dict[Hashable, Array]:
        """Each channel's part of the tensor's size, in the trial in which that is largest."""
        shares: dict[Hashable, Array] = {}
        counts: dict[Hashable, Array] = {}
        for trial, result in self._results.items():
            sizes = np.where(np.isfinite(result), np.abs(result), 0)
            is_significant = 4 * self._own[trial] >= self._usual
            for key, others in channel_axes(result.shape).items():
                count = np.count_nonzero(sizes, others, keepdims=True)
                mean = sizes.sum(others, np.float64, keepdims=True) / np.maximum(count, 1)
                shares[key] = np.maximum(shares.get(key, 0), mean / (self.of_tensor(trial) or 1))
                counts[key] = counts.get(key, 0) + count * is_significant
        return {
            key: np.where(counts[key] < _FEWEST_ELEMENTS, 1, each.clip(self.least_share, 1))
            for key, each in shares.items()
        }
