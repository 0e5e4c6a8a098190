"""Chooses the range of each quantized tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np

from circlepass.analysis.attention import MASKING, Kind, read_softmax
from circlepass.ir import Array, DType, Node, Value
from circlepass.ops import MOVEMENT, data
from circlepass.ops.quantization import QuantParams
from circlepass.quantizer.calibration import BIN_CENTRES, Histogram
from circlepass.quantizer.layers import FILL
from circlepass.quantizer.operators import PICKING
from circlepass.quantizer.saturation import SOFTMAX_DEPTH

CAUTIONS = (8.0, 1.0, np.inf)
"""How many times an error from clipping counts, against one from rounding. The search tries each:
the rare large numbers matter little in some models, and most in others."""

_SHARES = 2 ** (np.arange(16, -41, -1) / 8)
"""Of the extremes, at which a range may end."""
_DEVIATIONS, _LIKELIHOODS = np.array([0, 1, 2]), np.array([0.7, 0.24, 0.06])
"""New samples are taken to be the known ones, larger by so many times their spread."""
_HEADROOM = 1.5
"""16 bits can spare room for what the samples did not show."""


class Ranges:
    def __init__(
        self, nodes: Iterable[Node], histograms: Mapping[Value, Histogram], caution: float
    ) -> None:
        self._histograms, self._caution = histograms, caution
        self._known: dict[tuple[Value, DType], QuantParams] = {}
        self._masked: dict[Value, tuple[float, float]] = {}
        for node in nodes:
            self._saturate_masks(node)

    def coding(self, value: Value, dtype: DType) -> QuantParams:
        while (user := value.sole_user) and user.op in PICKING and len(user.outputs) == 1:
            if user.output not in self._histograms or value in self._masked:
                break
            value = user.output
        if (value, dtype) not in self._known:
            self._known[value, dtype] = QuantParams.spanning(*self._range(value, dtype), dtype)
        return self._known[value, dtype]

    def _range(self, value: Value, dtype: DType) -> tuple[float, float]:
        if value in self._masked:
            return self._masked[value]
        seen = self._histograms.get(value) or Histogram()
        if seen.least < -FILL or seen.most > FILL:
            # Infinities saturate, and so need a place of their own at an end.
            reach = 2 * max(-seen.low, seen.high, 1)
            return max(seen.least, -reach), min(seen.most, reach)
        if seen.low == seen.high:
            return 0, 1  # It was always 0, as a mask can be.
        if dtype is DType.INT16:
            room = _HEADROOM * math.exp(2 * seen.spread)
            return room * seen.low, room * seen.high
        user = value.sole_user
        room = math.exp(seen.spread / 2)
        # The largest scores decide a classifier's answer, or a SOFTMAX.
        if value.is_visible or (user and "SOFTMAX" in user.op):
            return room * seen.low, room * seen.high
        if self._caution < np.inf:
            return least_error_range(seen, self._caution)
        low, high = least_error_range(seen, CAUTIONS[0])
        return min(low, seen.low), max(high, seen.high)

    def _saturate_masks(self, node: Node) -> None:
        """A fill that the caller feeds in would take up the whole range. It is clipped instead."""
        softmax = read_softmax(node)
        if softmax is None or (beta := node.option("beta")) <= 0:
            return
        scores = self._histograms.get(node.inputs[0]) or Histogram()
        depth = 2 * (scores.high - scores.low) + SOFTMAX_DEPTH / beta
        for step in softmax.steps:
            if (seen := self._histograms.get(step.node.output)) and seen.least <= -MASKING:
                self._masked[step.node.output] = -depth, seen.high
            mask = step.operand if step.kind is Kind.BIAS and step.number > 0 else None
            while mask and (seen := self._histograms.get(mask)) and seen.least <= -MASKING:
                self._masked[mask] = min(-depth, self._masked.get(mask, (0, 0))[0]), seen.high
                mover = mask.made_by(*MOVEMENT)
                mask = data(mover) if mover else None


def least_error_range(seen: Histogram, caution: float) -> tuple[float, float]:
    """For 8 bits: the range with the least squared error from rounding and clipping together."""
    is_used = (seen.counts > 0) & (np.abs(BIN_CENTRES) > 1e-30)  # A 0 is exact in any range.
    numbers = np.clip(BIN_CENTRES[is_used].astype(np.float64), seen.low, seen.high)
    counts = seen.counts[is_used].astype(np.float64)
    growth = np.exp(seen.spread * _DEVIATIONS)
    numbers, counts = np.outer(growth, numbers).ravel(), np.outer(_LIKELIHOODS, counts).ravel()
    lows, highs = seen.low * _SHARES, seen.high * _SHARES

    def clipped(beyond: Array) -> Array:
        return np.asarray(np.square(np.maximum(beyond, 0)) @ counts)

    clipping = clipped(lows[:, None] - numbers)[:, None] + clipped(numbers - highs[:, None])
    rounding = np.square((highs - lows[:, None]) / 255) / 12 * counts.sum()
    first, second = np.unravel_index((rounding + caution * clipping).argmin(), rounding.shape)
    return float(lows[first]), float(highs[second])
