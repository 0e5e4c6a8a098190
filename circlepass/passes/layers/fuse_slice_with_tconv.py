"""A TRANSPOSE_CONV computes only the window that a SLICE takes from it.

Its padding is SAME or VALID, and LiteRT refuses an output size from which that padding does not
lead back to the input's size. So only some windows can be had as they are.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from circlepass.analysis.layers import Layer
from circlepass.ir import Node, Padding, Value
from circlepass.rewrite import Pass, Patch, Rule, require
from circlepass.rewrite.weights import stored_like


@dataclass(frozen=True)
class Axis:
    """`size` rows from `start` on, of all those that the filter reaches."""

    inputs: int
    kernel: int
    stride: int
    size: int
    start: int = 0

    @property
    def excess(self) -> int:
        return (self.inputs - 1) * self.stride + self.kernel - self.size

    @property
    def natural_start(self) -> int:
        return max(0, self.excess // 2)

    def leads_back(self, padding: int) -> bool:
        reach = 1 if padding == Padding.SAME else self.kernel
        return (self.size + self.stride - reach) // self.stride == self.inputs

    @property
    def margins(self) -> tuple[int, int]:
        """The zeros before and after the filter that make `start` the natural one."""
        end = self.excess - self.start
        return max(0, end - self.start - 1), max(0, self.start - end)


@dataclass(frozen=True)
class Window:
    layer: Layer
    axes: tuple[Axis, ...]
    channels: slice

    @staticmethod
    def of(node: Node) -> Window | None:
        whole = node.inputs[0]
        layer = Layer.of(whole.producer, "TRANSPOSE_CONV") if whole.sole_user else None
        begin, size, shape = node.inputs[1].ints, node.output.static_shape, whole.static_shape
        if layer is None or not (begin and size and shape) or size[0] != shape[0] or 0 in size:
            return None
        source, kernel = layer.source.static_shape, layer.weights.shape
        if not source or not kernel or not layer.weights.is_const:
            return None
        axes = []
        for place, name in ((1, "stride_h"), (2, "stride_w")):
            old = Axis(source[place], kernel[place], layer.node.option(name), shape[place])
            if not 0 < old.stride <= old.kernel or not old.leads_back(layer.node.option("padding")):
                return None
            axes.append(replace(old, size=size[place], start=old.natural_start + begin[place]))
        return Window(layer, tuple(axes), slice(begin[3], begin[3] + size[3]))

    def computed(self, op: Patch, padding: Padding) -> Value:
        layer, margins = self.layer, [axis.margins for axis in self.axes]
        weights, bias = layer.weights, [layer.bias] if layer.bias else []
        channels = len(range(layer.channels)[self.channels])
        if padding == Padding.VALID:
            margins = [(0, 0), (0, 0)]
        if channels < layer.channels or np.any(margins):
            cut = np.asarray(weights.const)[self.channels]
            weights = stored_like(op, np.pad(cut, [(0, 0), *margins, (0, 0)]), weights)
            bias = [stored_like(op, layer.bias_numbers[self.channels], each) for each in bias]
        shape = [*(layer.source.shape or ())[:1], *(axis.size for axis in self.axes), channels]
        op.take_activation(layer.node)
        op.stop_at(layer.node.inputs[0])
        return op.clone(layer.node, [shape, weights, layer.source, *bias], padding=int(padding))


class SliceAsPadding(Rule):
    roots = ("SLICE",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        window = Window.of(node)
        for padding in (Padding.VALID, Padding.SAME):
            if window and all(
                axis.leads_back(padding) and axis.start == axis.natural_start
                for axis in window.axes
            ):
                return window.computed(op, padding)
        return None


class SliceAsWiderFilter(Rule):
    """Zeros around the filter move the window, at the price of multiplying by them."""

    roots = ("SLICE",)
    only_when_named = True
    grows = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        window = Window.of(node)
        if window is None or not all(axis.leads_back(Padding.SAME) for axis in window.axes):
            return None
        return window.computed(op, Padding.SAME)


class SliceOfSmallerResult(Rule):
    """No padding allows so small a window: SAME cuts off a part, a STRIDED_SLICE the rest."""

    roots = ("SLICE",)
    only_when_named = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        window = Window.of(node)
        if window is None:
            return None
        same = [replace(axis, size=axis.inputs * axis.stride) for axis in window.axes]
        same = [replace(axis, start=axis.natural_start) for axis in same]
        begin = [wanted.start - axis.start for wanted, axis in zip(window.axes, same, strict=True)]
        end = [first + wanted.size for first, wanted in zip(begin, window.axes, strict=True)]
        result = replace(window, axes=tuple(same)).computed(op, Padding.SAME)
        holds = min(begin) >= 0 and all(n <= axis.size for n, axis in zip(end, same, strict=True))
        is_smaller = (result.size or 0) < (node.inputs[0].size or 0)
        require(holds and is_smaller, "no padding of the layer gives this window", node.output)
        batch, _, _, channels = result.shape or ()
        return op.STRIDED_SLICE(result, [0, *begin, 0], [batch, *end, channels], [1, 1, 1, 1])


PASSES = [
    Pass(
        "fuse_slice_with_tconv",
        "Let a TRANSPOSE_CONV compute only what a SLICE keeps; what no padding can cut off is left "
        "to a STRIDED_SLICE.",
        *(SliceAsPadding, SliceAsWiderFilter, SliceOfSmallerResult),
    )
]
