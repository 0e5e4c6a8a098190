"""The window that a convolution, a pool or a PAD slides along one axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from circlepass.ir import DYNAMIC, Padding

Margin: TypeAlias = tuple[int, int]
"""The padding before and after an axis."""

_LONG = 1 << 16


def trial_sizes(size: int, stride: int) -> Sequence[int]:
    """Windows repeat with the stride, so these sizes stand for all that a dynamic `size` can be."""
    return range(_LONG, _LONG + stride) if size == DYNAMIC else (size,)


@dataclass(frozen=True)
class Window:
    """Result `i` reads the inputs `i * stride + tap * dilation`, counted from the padding's start.

    The methods take the `size` of the input. Only `count` and `is_same` take a dynamic one.
    """

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    pads: Margin | None = (0, 0)
    """None stands for SAME padding, which depends on the size."""

    @staticmethod
    def of(taps: int, stride: int, padding: int, dilation: int = 1) -> Window:
        """A single tap has neither padding nor dilation, so windows that read alike are equal."""
        if taps == 1:
            return Window(1, stride)
        return Window(taps, stride, dilation, None if padding == Padding.SAME else (0, 0))

    @property
    def span(self) -> int:
        """The number of inputs from the first tap to the last, both included."""
        return (self.taps - 1) * self.dilation + 1

    @property
    def offsets(self) -> range:
        return range(0, self.span, self.dilation)

    def margin(self, size: int = 1) -> Margin:
        """The padding is widest at size 1. Without a stride, it is the same at every size."""
        if self.pads is not None:
            return self.pads
        total = max(0, self.span - 1 - (size - 1) % self.stride)
        return total // 2, total - total // 2

    def count(self, size: int) -> int:
        """The number of results."""
        if self.pads is None:
            return DYNAMIC if size == DYNAMIC else -(-size // self.stride)
        if DYNAMIC in (size, self.taps):
            return DYNAMIC
        return max(0, int((size + sum(self.pads) - self.span) // self.stride) + 1)

    def starts(self, size: int) -> range:
        """The input under the first tap of each result. Padding lies below 0."""
        first = -self.margin(size)[0]
        return range(first, first + self.count(size) * self.stride, self.stride)

    def reads(self, results: range, size: int) -> range:
        """The inputs that a run of `results` needs. Those outside `range(size)` are padding."""
        first = results.start * self.stride - self.margin(size)[0]
        return range(first, first + (len(results) - 1) * self.stride + self.span)

    def overhang(self, size: int) -> tuple[bool, bool]:
        """Whether the window reads padding before the input, and after it."""
        read = self.reads(range(self.count(size)), size)
        return read.start < 0, read.stop > size

    def is_same(self, size: int) -> bool:
        """Whether SAME padding gives the same results."""
        same = replace(self, pads=None)
        sizes = trial_sizes(size, self.stride)
        return self.stride > 0 and all(self.starts(n) == same.starts(n) for n in sizes)
