"""Tells rounding from a fault: a result may not be much further from the exact one than the
original is. That can excuse a difference, and is never evidence."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import repeat

import numpy as np

from circlepass.ir import Array, DType
from circlepass.runtime.child import RunFailure
from circlepass.runtime.exact import ExactRunner, Overflow
from circlepass.runtime.inputs import Entry
from circlepass.runtime.trials import Results, Trial
from circlepass.verify.metrics.closeness import FLOAT16_TOLERANCE, TOLERANCE
from circlepass.verify.metrics.comparison import Comparison, Reading

_MARGIN = 4
_LAST_BITS = 2.4e-7
"""Two units in the last place of a float32."""
_ATTEMPTS = 3
_VAST = 1e30


def past_own_rounding(comparison: Comparison, readings: Sequence[Reading]) -> Reading | None:
    """The first of a region's `readings` that the original's own rounding does not explain."""
    rounds = any(v.dtype.is_float for graph in comparison.reference.graphs for v in graph.values)
    for trial in dict.fromkeys(each.trial for each in readings):
        left = [each for each in readings if each.trial is trial]
        if not rounds or any(each.is_biased for each in left):
            return left[0]
        with suppress(Overflow):
            if left := _unexplained(comparison, left, _LAST_BITS, is_whole=False):
                return left[0]
    return None


def past_magnified_rounding(comparison: Comparison, readings: Sequence[Reading]) -> list[Reading]:
    """Those of a whole model's `readings` that regions within the tolerance cannot have caused.

    A model that quantizes, cancels or picks a maximum turns tiny changes into large ones.
    """
    nodes = comparison.reference.nodes()
    has_half = any(v.dtype is DType.FLOAT16 for node in nodes for v in node.inputs)
    spread = (FLOAT16_TOLERANCE if has_half else TOLERANCE) / 16
    return _unexplained(comparison, list(readings), spread, is_whole=True)


def agrees_exactly(comparison: Comparison, entry_points: Sequence[Entry], trial: Trial) -> bool:
    """Whether the model of `entry_points` equals the reference if neither rounds."""
    try:
        old, new = (
            ExactRunner(comparison.child, each).run([trial])[trial]
            for each in (comparison.entry_points, entry_points)
        )
    except (RunFailure, Overflow):
        return False
    pairs = enumerate(zip(old, new, strict=True))
    return not any(comparison.gap(trial, output, *pair).share for output, pair in pairs)


def _unexplained(
    comparison: Comparison, left: list[Reading], spread: float, is_whole: bool
) -> list[Reading]:
    """Each output is judged over all the trials in which it is apart."""
    trials = list(dict.fromkeys(each.trial for each in left))
    if any(node.is_stateful for node in comparison.reference.nodes()):
        trials = list(comparison.expected[left[0].kernels])
    exact: Results = {}
    ignored = (RunFailure, Overflow) if is_whole else (RunFailure,)
    with suppress(*ignored):
        exact = ExactRunner(comparison.child, comparison.entry_points).run(trials)

    def distances(runs: Sequence[Results] | None) -> dict[tuple[str, int, int], float]:
        """Sum the errors of `runs` with the margin, or else the errors of the readings."""
        total: defaultdict[tuple[str, int, int], float] = defaultdict(float)
        for each in left:
            trial, output = each.trial, each.output
            right = (exact.get(trial) or comparison.expected[each.kernels][trial])[output]
            assert each.result is not None
            results = [run[trial][output] for run in runs or () if trial in run]
            for result, margin in zip(results, repeat(_MARGIN)) if runs else [(each.result, 1)]:
                gap = comparison.gap(trial, output, right, _at_poles(result, right), margin)
                total[_place(each)] += gap.excess
        return total

    found = distances(None)
    for kernels, runs in _roundings(comparison, trials if exact else [], spread):
        allowed = distances(runs)
        left = [
            each
            for each in left
            # A region's integers are compared with those of the same kernels alone.
            if not (is_whole or kernels in (None, each.kernels) or _is_float(comparison, each))
            or not found[_place(each)] <= allowed[_place(each)] < math.inf
            or (each.is_biased and not allowed[_place(each)])
        ]
        if not left:
            break
    return left


def _roundings(
    comparison: Comparison, trials: Sequence[Trial], spread: float
) -> Iterator[tuple[str | None, list[Results]]]:
    """Yield the original's results as each kind of kernels rounds them, then as others might."""
    yield from ((kernels, [results]) for kernels, results in comparison.expected.items())
    for seed in range(_ATTEMPTS if trials else 0):
        with suppress(RunFailure, Overflow):
            pair = (
                ExactRunner(comparison.child, comparison.entry_points, each, seed).run(trials)
                for each in (spread, -spread)
            )
            yield None, list(pair)


def _is_float(comparison: Comparison, reading: Reading) -> bool:
    return comparison.value(reading.trial, reading.output).dtype.is_float


def _place(reading: Reading) -> tuple[str, int, int]:
    return reading.kernels, reading.trial.entry_id, reading.output


def _at_poles(result: Array, exact: Array) -> Array:
    """Some kernels stop at the largest float, and what follows them computes on with that."""
    if result.shape != exact.shape or exact.dtype.kind != "f":
        return result
    return np.where(np.isinf(exact) & (result * np.sign(exact) > _VAST), exact, result)
