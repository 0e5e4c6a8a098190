"""A TRANSPOSE_CONV computes only the window that a SLICE takes from it.

Its padding is SAME or VALID, and LiteRT refuses an output size from which that padding does not
lead back to the input's size. So only some windows can be had as they are.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from circlepass.analysis.layers import Layer, TransposedWindow
from circlepass.analysis.slices import read_block
from circlepass.ir import Padding
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, ops, require
from circlepass.rewrite import MatchFailure, Pass, Stage
from circlepass.rewrite.weights import stored_like

_NO_PADDING = "no padding of the layer gives this window"


@dataclass(frozen=True)
class Crop:
    layer: Layer
    axes: tuple[TransposedWindow, ...]
    channels: slice

    @staticmethod
    def of(node: Node) -> Crop:
        whole = node.inputs[0]
        layer = Layer.of(whole.producer, "TRANSPOSE_CONV")
        if layer is None or not layer.weights.is_const:
            raise MatchFailure("the weights and the bias are not plain float constants", whole)
        block = read_block(node.output)
        if not (block and whole.size and layer.source.size):
            raise MatchFailure("the window is empty, or its sizes are not fixed")
        begin, size = block.begin, block.size
        require(size == node.output.shape, "the slice also adds or drops axes")
        require(size[:1] == whole.dims[:1], "the SLICE cuts the batch")
        axes = []
        for place, old in enumerate(require(TransposedWindow.both_of(layer.node), _NO_PADDING), 1):
            require(old.stride <= old.taps, "the layer's stride exceeds its filter")
            axes.append(replace(old, size=size[place], start=old.start + begin[place]))
        return Crop(layer, tuple(axes), slice(begin[3], begin[3] + size[3]))

    def computed(self, op: Patch, padding: Padding) -> Value:
        layer, margins = self.layer, [axis.filter_margins for axis in self.axes]
        weights, bias = layer.weights, [layer.bias] if layer.bias else []
        channels = len(range(layer.channels)[self.channels])
        if padding == Padding.VALID:
            margins = [(0, 0), (0, 0)]
        if channels < layer.channels or np.any(margins):
            cut = np.asarray(weights.const)[self.channels]
            weights = stored_like(op, np.pad(cut, [(0, 0), *margins, (0, 0)]), weights)
            bias = [stored_like(op, layer.bias_numbers[self.channels], each) for each in bias]
        shape = [*layer.source.dims[:1], *(axis.size for axis in self.axes), channels]
        op.take_activation(layer.node)
        op.stop_at(layer.node.inputs[0])
        return op.clone(layer.node, [shape, weights, layer.source, *bias], padding=int(padding))


class SlicedLayer(Pattern):
    stage = Stage.SIMPLIFY
    trusts_sizes = True  # The size of the result is a constant, and allows no other input.

    def pattern(self) -> Expr:
        return ops.SLICE(ops.TRANSPOSE_CONV, ...)


class SliceAsPadding(SlicedLayer):
    def pattern(self) -> Expr:
        return super().pattern() | ops.STRIDED_SLICE(ops.TRANSPOSE_CONV, ...).where(rank=4)

    def replacement(self, op: Patch) -> Value:
        window = Crop.of(op.root)
        for padding in (Padding.VALID, Padding.SAME):
            if all(a.leads_back(padding) and a.start == a.natural_start for a in window.axes):
                return window.computed(op, padding)
        raise MatchFailure(_NO_PADDING)


class SliceAsWiderFilter(SlicedLayer):
    """Zeros around the filter move the window, at the price of multiplying by them."""

    only_on_request = True

    def replacement(self, op: Patch) -> Value:
        window = Crop.of(op.root)
        require(all(axis.leads_back(Padding.SAME) for axis in window.axes), _NO_PADDING)
        return window.computed(op, Padding.SAME)


class SliceOfSmallerResult(SlicedLayer):
    """No padding allows so small a window: SAME cuts off a part, a STRIDED_SLICE the rest."""

    only_on_request = True

    def replacement(self, op: Patch) -> Value:
        window = Crop.of(op.root)
        same = [replace(axis, size=axis.inputs * axis.stride) for axis in window.axes]
        same = [replace(axis, start=axis.natural_start) for axis in same]
        begin = [wanted.start - axis.start for wanted, axis in zip(window.axes, same, strict=True)]
        end = [first + wanted.size for first, wanted in zip(begin, window.axes, strict=True)]
        result = replace(window, axes=tuple(same)).computed(op, Padding.SAME)
        holds = min(begin) >= 0 and all(n <= axis.size for n, axis in zip(end, same, strict=True))
        is_smaller = (result.size or 0) < (op.root.inputs[0].size or 0)
        require(holds and is_smaller, _NO_PADDING)
        batch, _, _, channels = result.dims
        return op.STRIDED_SLICE(result, [0, *begin, 0], [batch, *end, channels], [1, 1, 1, 1])


PASSES = [
    Pass(
        "fuse_slice_with_tconv",
        "Let a TRANSPOSE_CONV compute only what a SLICE keeps; what no padding can cut off is left "
        "to a STRIDED_SLICE.",
        *(SliceAsPadding, SliceAsWiderFilter, SliceOfSmallerResult),
    )
]
