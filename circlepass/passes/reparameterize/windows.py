"""Where a convolution reads along one axis, and which one convolution reads as several do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import NamedTuple

from circlepass.ir import DYNAMIC, Node, Padding
from circlepass.rewrite import MatchFailure, require

HOLES = "the merged kernel would have taps that no layer has"
UNALIGNED = "the layers' padding does not line up at every size"
_LONG = 1 << 16


class Placement(NamedTuple):
    start: int
    """The input under the first tap of the first result. Padding lies below 0."""
    results: int


def trial_sizes(size: int, stride: int) -> Sequence[int]:
    """Placements repeat with the stride, so these stand for all that a dynamic `size` can be."""
    return range(_LONG, _LONG + stride) if size == DYNAMIC else (size,)


@dataclass(frozen=True)
class Window:
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pads: tuple[int, int] | None = (0, 0)
    """None for SAME, which depends on the size."""

    @staticmethod
    def of(node: Node, axis: str, taps: int) -> Window:
        is_same = node.option("padding") == Padding.SAME and taps > 1
        dilation = node.option(f"dilation_{axis}_factor") if taps > 1 else 1
        return Window(taps, node.option(f"stride_{axis}"), dilation, None if is_same else (0, 0))

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def offsets(self) -> range:
        return range(0, self.reach, self.dilation)

    def placed(self, size: int) -> Placement:
        if self.pads is not None:
            return Placement(-self.pads[0], (size + sum(self.pads) - self.reach) // self.stride + 1)
        count = -(-size // self.stride)
        return Placement(-(max(0, (count - 1) * self.stride + self.reach - size) // 2), count)

    def overhang(self, size: int) -> tuple[bool, bool]:
        """Whether it reads padding before the input, and after it."""
        start, count = self.placed(size)
        return start < 0, start + (count - 1) * self.stride + self.reach > size

    def is_same(self, size: int) -> bool:
        same = replace(self, pads=None)
        return all(self.placed(n) == same.placed(n) for n in trial_sizes(size, self.stride))


def in_a_row(first: Window, second: Window, size: int) -> tuple[Window, bool]:
    """The window of both, and whether the second reads padding, where the first adds no bias."""
    stride, wanted, is_padded = first.stride * second.stride, {}, False
    for n in trial_sizes(size, stride):
        start, between = first.placed(n)
        before, after = second.overhang(between)
        # The first layer must find only zeros where the second one's padding lies.
        is_clear = not (before and start - first.stride + first.reach > 0)
        is_clear &= not (after and start + between * first.stride < n)
        require(is_clear, "the second layer pads what the first one would compute")
        is_padded |= before or after
        inner, count = second.placed(between)
        wanted[n] = Placement(start + inner * first.stride, count)
    offsets = {a + first.stride * b for a in first.offsets for b in second.offsets}
    return _fitted(offsets, stride, wanted), is_padded


def side_by_side(windows: Sequence[Window], size: int) -> tuple[Window, list[int]]:
    """The window that covers them all, and how far into it each one starts."""
    stride = windows[0].stride
    require(all(each.stride == stride for each in windows), "the branches differ in stride")
    wanted, shifts = {}, set()
    for n in trial_sizes(size, stride):
        starts, counts = zip(*(each.placed(n) for each in windows), strict=True)
        require(len(set(counts)) == 1, UNALIGNED)
        wanted[n] = Placement(min(starts), counts[0])
        shifts.add(tuple(start - min(starts) for start in starts))
    require(len(shifts) == 1, UNALIGNED)
    found = [*shifts.pop()]
    offsets = {n + shift for each, shift in zip(windows, found, strict=True) for n in each.offsets}
    return _fitted(offsets, stride, wanted), found


def _fitted(offsets: Iterable[int], stride: int, wanted: Mapping[int, Placement]) -> Window:
    taps = sorted(offsets)
    window = Window(len(taps), stride, gcd(*taps) or 1)
    require(taps == [*window.offsets], HOLES)
    require(1 in (stride, window.dilation), "few kernels take both a stride and a dilation")
    before = max(0, *(-each.start for each in wanted.values()))
    spans = ((count - 1) * stride + window.reach - n for n, (_, count) in wanted.items())
    for pads in ((before, max(0, max(spans) - before)), None):
        window = replace(window, pads=pads)
        if all(each.results > 0 and window.placed(n) == each for n, each in wanted.items()):
            return window
    raise MatchFailure(UNALIGNED)
