"""How far apart two results are, and how far apart rounding alone may put them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from circlepass.ir import Array, Shape, Value
from circlepass.runtime.sampling import sample

TOLERANCE = 1e-4
FLOAT16_TOLERANCE = 2e-3
"""This applies where a float16 constant was rewritten, since it has only 3 exact digits."""

_SAMPLED_ELEMENTS = 1 << 12
_GAIN = 0.03
"""Quantized values that span few steps can be scaled by this much, and each move by under one."""


class Error(NamedTuple):
    relative: float = 0.0
    absolute: float = 0.0


def largest(errors: Iterable[Error]) -> Error:
    return Error(*map(max, zip(Error(), *errors, strict=True)))


class Movement(NamedTuple):
    """How far the outputs of one model lie from those of another, with the same kernels."""

    largest: float = 0.0
    """The largest difference in any element. For a quantized output it is in steps."""
    share: float = 0.0
    """The largest share of one output's elements that differ: floats, past the tolerance."""
    steps: float = 0.0
    """The largest difference in a quantized output."""
    unquantized: float = 0.0
    """The largest difference in any other output."""


class Gap(NamedTuple):
    """The difference between two results for one tensor."""

    error: Error = Error()
    share: float = 0.0
    """The share of the elements that are past the tolerance."""
    excess: float = 0.0
    """The sum of those elements' relative errors, each capped at 1."""


def gap_between(
    old: Array,
    new: Array,
    typical: float | Array,
    tolerance: float = TOLERANCE,
    *,
    is_quantized: bool = False,
    skips_nan: bool = False,
    margin: float = 1.0,
) -> Gap:
    """A float is judged by its own size plus a `typical` one, and then times `margin`.

    One step of a quantized tensor counts as the tolerance. All else must be equal.
    """
    is_text = old.dtype.kind in "OSU"
    is_comparable = old.shape == new.shape and (is_text or old.dtype == new.dtype)
    if is_comparable and np.array_equal(old, new):
        return Gap()
    if is_text or not is_comparable:
        return Gap(Error(math.inf, math.inf), 1.0, math.inf)
    wide = np.result_type(old, np.float32)
    a, b = (np.atleast_1d(each).astype(wide, copy=False) for each in (old, new))
    with np.errstate(all="ignore"):
        gap, size = np.abs(a - b), np.abs(a)
        if not np.isfinite(gap.max()):
            same = (a == b) | (np.isnan(a) & (skips_nan | np.isnan(b)))
            if old.dtype.kind == "f":  # Some kernels give the largest float for an infinity.
                same |= np.isinf(a) & (b == np.nan_to_num(a))
            gap = np.where(same, 0, np.where(np.isnan(gap), math.inf, gap))
            size = np.where(np.isfinite(size), size, 0)
        if old.dtype.kind in "fc":
            relative = gap / (size + (typical if np.any(typical) else 1.0))
        elif is_quantized:
            relative = gap.astype(np.float64) * tolerance
        else:
            relative = np.atleast_1d(1.0 * (old != new))
    beyond = margin * relative[relative > tolerance / margin]
    error = Error(float(relative.max()), float(gap.max()))
    return Gap(error, beyond.size / gap.size, float(np.minimum(beyond, 1).sum()))


def movement_of(value: Value, old: Array, new: Array, gap: Gap) -> Movement:
    """One step of a quantized tensor is within the tolerance, and is a movement all the same."""
    largest, share = gap.error.absolute, gap.share
    if largest and old.dtype.kind in "iu" and old.shape == new.shape:
        share = np.count_nonzero(old != new) / old.size
    if value.is_quantized:
        return Movement(largest, share, steps=largest)
    return Movement(largest, share, unquantized=largest)


def furthest(movements: Iterable[Movement]) -> Movement | None:
    found = list(movements)
    return Movement(*map(max, zip(*found, strict=True))) if found else None


def typical_size(result: Array) -> float:
    """The mean magnitude, where outliers such as a mask's -1e9 count for little."""
    if result.dtype.kind not in "fc":
        return 0.0
    sizes = np.abs(sample(result, _SAMPLED_ELEMENTS)).astype(np.float64)
    sizes = np.sort(sizes[(sizes > 0) & (sizes < np.inf)])
    return float(np.minimum(sizes, 1000 * sizes[sizes.size // 4]).mean()) if sizes.size else 0.0


def channel_axes(shape: Shape) -> dict[Hashable, tuple[int, ...]]:
    """Map each possible channel axis, by a key that all trials share, to the other axes."""
    return {
        (len(shape), axis, size): (*range(axis), *range(axis + 1, len(shape)))
        for axis, size in enumerate(shape)
        if size > 1
    }


def is_biased(olds: Sequence[Array], news: Sequence[Array]) -> bool:
    """Whether quantized values are off in one direction, overall or in a channel, or by a factor.

    Rounding errs in both directions.
    """
    if not olds or any(old.shape != new.shape for old, new in zip(olds, news, strict=True)):
        return False
    limits = np.iinfo(olds[0].dtype)
    tallies: dict[Hashable, Array] = {}
    for a, b in zip(olds, news, strict=True):
        is_free = (a != b) | ((a > limits.min) & (a < limits.max))
        pair = np.stack([(b > a).astype(np.int8) - (b < a), is_free])
        for key, others in [(None, tuple(range(a.ndim))), *channel_axes(a.shape).items()]:
            tallies[key] = tallies.get(key, 0) + pair.sum(tuple(axis + 1 for axis in others))
    for steps, counts in tallies.values():
        if (np.abs(steps) > 0.3 * counts + 2 * np.sqrt(counts)).any():
            return True
    old, new = (np.concatenate([a.reshape(-1) for a in each]) for each in (olds, news))
    signs = np.subtract(new, old, dtype=np.int64).clip(-1, 1)
    middle = np.add(new, old, dtype=np.float64) / 2
    middle -= middle.mean()
    pulls = signs * middle
    return bool(abs(pulls.sum()) > _GAIN * (middle**2).sum() + 4 * np.sqrt((pulls**2).sum()))


def has_numbers(result: Array) -> bool:
    return result.size > 0 and (result.dtype.kind != "f" or bool(np.isfinite(result).any()))


def varies(results: Sequence[Array]) -> bool:
    """Whether the results depend on the input: not all NaN, not empty, not stuck at a clamp."""
    usable = [each for each in results if has_numbers(each)]
    for other in usable[1:]:
        if other.shape != usable[0].shape:
            return True
        differs = np.asarray(other != usable[0])
        if other.dtype.kind == "f":
            differs = differs & (np.isfinite(other) | np.isfinite(usable[0]))
        if differs.any():
            return True
    return False
