"""Measures one output against its float reference: as a whole, and channel by channel.

A channel is one index along any axis, since a detector may keep its scores on any of them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from circlepass.ir import Array, Shape, Value
from circlepass.ir.constants import dequantized
from circlepass.verify.metrics.closeness import TOLERANCE
from circlepass.verify.quantized.float_reference import is_int_activation


class Channels(NamedTuple):
    """Root mean squares for each index along one axis."""

    axis: int
    samples: int
    """The count of numbers that were seen in each channel."""
    errors: Array
    """The errors, with a row for each trial."""
    spreads: Array
    """The amounts by which the reference varies with the input."""
    steps: Array
    """The amounts by which one rounding can move a number."""


class Deviation(NamedTuple):
    distance: float
    """The root mean square error, in units in which a constant answer scores 1."""
    channels: Mapping[tuple[Shape, int], Channels]
    """The errors by channel, keyed by the tensor's shape and the axis."""


class Reference:
    """The float reference's results for one output, in all trials."""

    def __init__(self, value: Value, results: Sequence[Array]) -> None:
        self._value, self._results = value, [_numbers(value, each) for each in results]
        groups: defaultdict[Shape, list[int]] = defaultdict(list)
        for number, each in enumerate(results):
            groups[each.shape].append(number)
        self._groups = {s: each for s, each in groups.items() if len(each) > 1 and 0 not in s}
        self._variance = 0.0
        self._scales: dict[tuple[Shape, int], tuple[Array, Array]] = {}
        for shape, trials in self._groups.items():
            self._take_in(shape, [self._results[each] for each in trials])

    def deviation(self, results: Sequence[Array]) -> Deviation | None:
        """Return None if the reference does not vary. Labels and booleans are right or wrong."""
        if [each.shape for each in results] != [each.shape for each in self._results]:
            return Deviation(math.inf, {})
        if not self._variance:
            return None
        error, rows = 0.0, defaultdict(list)
        for shape, trials in self._groups.items():
            for trial in trials:
                exact, found = self._results[trial], _numbers(self._value, results[trial])
                if exact.dtype.kind != "f":
                    error += np.count_nonzero(exact != found)
                    continue
                with np.errstate(invalid="ignore"):
                    gaps = np.subtract(found, exact, dtype=np.float64)
                squares = np.square(np.where(np.isfinite(exact), gaps, 0))
                error += float(squares.sum())
                for axis, means in _channel_means(squares).items():
                    rows[shape, axis].append(np.sqrt(means))
        if not math.isfinite(error):
            return Deviation(math.inf, {})
        channels = {}
        for (shape, axis), errors in rows.items():
            samples = len(errors) * math.prod(shape) // shape[axis]
            scales = self._scales[shape, axis]
            channels[shape, axis] = Channels(axis, samples, np.stack(errors), *scales)
        return Deviation(math.sqrt(error / self._variance), channels)

    def _take_in(self, shape: Shape, results: Sequence[Array]) -> None:
        if results[0].dtype.kind != "f":
            labels = np.stack(results)
            unequal = sum(np.count_nonzero(labels != row) for row in labels)
            self._variance += unequal / (len(labels) - 1) / 2
            return
        counts, means, squares = np.zeros(shape, np.int32), np.zeros(shape), np.zeros(shape)
        for each in results:  # This is Welford's method, which needs no copy of all trials.
            is_number = np.isfinite(each)
            counts += is_number
            gaps = np.where(is_number, each - means, 0)
            moves = gaps / np.maximum(counts, 1)
            means += moves
            squares += gaps * (gaps - moves)
        variances = squares / np.maximum(counts - 1, 1)
        self._variance += float((variances * counts).sum())
        step, sizes = _step(self._value), _channel_means(np.square(means))
        for axis, each in _channel_means(variances).items():
            self._scales[shape, axis] = np.sqrt(each), step + TOLERANCE * np.sqrt(sizes[axis])


def _channel_means(numbers: Array) -> dict[int, Array]:
    """For each axis that has several indices, the mean at each of them."""
    found, shape = {}, numbers.shape
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1:
            table = numbers.reshape(-1, shape[axis])
            found[axis], numbers = table.mean(0), table.mean(1)
    return found


def _step(value: Value) -> float:
    """Return the scale of the quantized tensor that `value` is or comes from, or else 0."""
    source = node.inputs[0] if (node := value.made_by("DEQUANTIZE")) else value
    scheme = source.quantization
    return float(scheme.scale[0]) if scheme and is_int_activation(source) else 0


def _numbers(value: Value, result: Array) -> Array:
    real = dequantized(result, value.quantization) if result.dtype.kind in "iu" else None
    return result if real is None else real
