"""Finds the one window that reads what several do, in a row or side by side."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import gcd

from circlepass.ops.windows import Window, trial_sizes
from circlepass.rewrite import MatchFailure, require

HOLES = "the merged kernel would have taps that no layer has"
UNALIGNED = "the layers' padding does not line up at every size"


def in_a_row(first: Window, second: Window, size: int) -> tuple[Window, bool]:
    """The window of both, and whether the second reads padding, where the first adds no bias."""
    stride, wanted, is_padded = first.stride * second.stride, {}, False
    for n in trial_sizes(size, stride):
        start, between = first.starts(n).start, first.count(n)
        before, after = second.overhang(between)
        # The first layer must find only zeros where the second one's padding lies.
        is_clear = not (before and start - first.stride + first.span > 0)
        is_clear &= not (after and start + between * first.stride < n)
        require(is_clear, "the second layer pads what the first one would compute")
        is_padded |= before or after
        inner = second.starts(between)
        wanted[n] = start + inner.start * first.stride, len(inner)
    offsets = {a + first.stride * b for a in first.offsets for b in second.offsets}
    return _fitted(offsets, stride, wanted), is_padded


def side_by_side(windows: Sequence[Window], size: int) -> tuple[Window, list[int]]:
    """The window that covers them all, and how far into it each one starts."""
    stride = windows[0].stride
    require(all(each.stride == stride for each in windows), "the branches differ in stride")
    wanted, shifts = {}, set()
    for n in trial_sizes(size, stride):
        require(len({each.count(n) for each in windows}) == 1, UNALIGNED)
        starts = [each.starts(n).start for each in windows]
        wanted[n] = min(starts), windows[0].count(n)
        shifts.add(tuple(start - min(starts) for start in starts))
    require(len(shifts) == 1, UNALIGNED)
    found = [*shifts.pop()]
    offsets = {n + shift for each, shift in zip(windows, found, strict=True) for n in each.offsets}
    return _fitted(offsets, stride, wanted), found


def _fitted(offsets: Iterable[int], stride: int, wanted: Mapping[int, tuple[int, int]]) -> Window:
    """`wanted` gives, for each size, the first input that is read and the number of results."""
    taps = sorted(offsets)
    window = Window(len(taps), stride, gcd(*taps) or 1)
    require(taps == [*window.offsets], HOLES)
    require(1 in (stride, window.dilation), "few kernels take both a stride and a dilation")
    before = max(0, *(-start for start, _ in wanted.values()))
    spans = ((count - 1) * stride + window.span - n for n, (_, count) in wanted.items())
    for pads in ((before, max(0, max(spans) - before)), None):
        window = replace(window, pads=pads)
        placed = {n: (window.starts(n).start, window.count(n)) for n in wanted}
        if placed == wanted and all(count > 0 for _, count in placed.values()):
            return window
    raise MatchFailure(UNALIGNED)
