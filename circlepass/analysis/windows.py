"""The windows that a convolution or a pool slides over an image."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from circlepass.ir import DYNAMIC, Node, Padding

Margin: TypeAlias = tuple[int, int]
"""The zeros before and after an axis."""


@dataclass(frozen=True)
class Window:
    """A convolution or a pool along one axis."""

    taps: int
    stride: int
    dilation: int

    @staticmethod
    def both_of(conv: Node) -> list[Window]:
        """Along the height and the width. Empty unless the kernel's shape is known."""
        if conv.op.endswith("POOL_2D"):
            sides = (("filter_height", "stride_h"), ("filter_width", "stride_w"))
            return [Window(conv.option(taps), conv.option(stride), 1) for taps, stride in sides]
        kernel = conv.inputs[1].static_shape or ()
        return [
            Window(taps, conv.option(f"stride_{axis}"), conv.option(f"dilation_{axis}_factor"))
            for axis, taps in zip("hw", kernel[1:3] if len(kernel) == 4 else (), strict=False)
        ]

    @property
    def reach(self) -> int:
        """From the first tap to the last."""
        return (self.taps - 1) * self.dilation

    def same_margin(self, size: int = 1) -> Margin:
        """What SAME padding adds to an axis. Without a stride, its size does not matter."""
        total = max(0, self.reach - (size - 1) % self.stride)
        return total // 2, total - total // 2

    def pads_as_same(self, margin: Margin, size: int) -> bool:
        """Whether VALID after `margin` has the windows of SAME. A dynamic size may be any."""
        return self.stride > 0 and all(
            margin[0] == self.same_margin(each)[0]
            and (each + sum(margin) - self.reach - 1) // self.stride == (each - 1) // self.stride
            for each in (range(1, self.stride + 1) if size == DYNAMIC else [size])
        )


def margins(node: Node) -> list[Margin] | None:
    """What its own padding adds to the height and the width, if that is known."""
    windows, sizes = Window.both_of(node), (node.inputs[0].shape or ())[1:3]
    if len(windows) != 2 or len(sizes) != 2 or min(each.stride for each in windows) < 1:
        return None
    if node.option("padding") != Padding.SAME:
        return [(0, 0), (0, 0)]
    return None if DYNAMIC in sizes else [*map(Window.same_margin, windows, sizes)]
