"""Three-dimensional convolutions as two-dimensional ones, on the frames of the volume.

The frames that one result reads are stacked along the channels. The RESHAPEs to and from rank 5
cancel against those of the neighbours.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from circlepass.ir import Activation, Array, Node, Padding, Shape, Value
from circlepass.ops import CLAMPS, Margin, Window, product
from circlepass.passes.common.low_rank import viewed
from circlepass.passes.common.views import sliced
from circlepass.rewrite import Pass, Patch, Rule, Stage, require

_MOST_FRAMES = 32
_DYNAMIC = "the shape is dynamic"


class _Layer:
    """A 3-D convolution, with the bias and the activation that converters leave behind it."""

    def __init__(self, op: Patch, node: Node) -> None:
        self._op, is_transposed = op, node.op == "CONV_3D_TRANSPOSE"
        self.x, self._weights, bias = (
            node.input(n) for n in ((2, 1, 3) if is_transposed else range(3))
        )
        kernel, self.padding = self._weights.dims, node.option("padding")
        for each in (self.x, self._weights, node.output):
            require(each.rank == 5 and min(each.dims[1:]) > 0, _DYNAMIC, each)
        given, self.channels = kernel[:2:-1] if is_transposed else kernel[3:]
        require(self.x.dims[4] == given, "its channels come in groups", self.x)
        steps = [(node.option(f"stride_{a}"), node.option(f"dilation_{a}_factor")) for a in "dhw"]
        require(min(np.min(steps), kernel[0]) > 0 and self.x.size != 0, "its result is empty")
        require(max(kernel[0], steps[0][0]) <= _MOST_FRAMES, "it spans too many frames")
        self.depth, self.height, self.width = (
            Window.of(taps, stride, self.padding, dilation)
            for taps, (stride, dilation) in zip(kernel, steps, strict=False)
        )
        self.result, self.activation = node.output, op.take_activation(node)
        self.bias = bias or self._following_bias() or op.constant(np.zeros(self.channels))
        user = None if self.activation else self.result.sole_user
        if user and user.op in ("RELU", "RELU6"):
            self.result, self.activation = user.output, Activation[user.op]
        op.stop_at(*node.inputs)

    def _following_bias(self) -> Value | None:
        user = self.result.sole_user
        if self.activation or not user or user.op != "ADD" or user.activation not in (0, *CLAMPS):
            return None
        bias = user.inputs[user.inputs[0] is self.result]
        is_by_channel = bias.size == self.channels and bias.dims[-1:] == (self.channels,)
        if not (bias.is_const and is_by_channel and user.output.rank == 5):
            return None
        self.result, self.activation = user.output, self._op.take_activation(user)
        return viewed(self._op, bias, (self.channels,))

    def weights(self, rearrange: Callable[[Array], Array], axis: int) -> Value:
        """The weights in another order, stored as they were. `axis` becomes the first."""
        unpacking = self._weights.made_by("DEQUANTIZE")
        stored = unpacking.inputs[0] if unpacking else self._weights
        scheme = stored.quantization if stored.is_quantized else None
        require(stored.array is not None, "the weights are not a dense constant", stored)
        if scheme and not scheme.per_tensor:
            require(scheme.axis == axis and not scheme.details, "its scales follow an axis", stored)
            scheme = replace(scheme, axis=0, carried={})
        require(unpacking or not scheme, "the weights are quantized", stored)
        numbers = np.ascontiguousarray(rearrange(np.asarray(stored.array)))
        moved = self._op.constant(numbers, quantization=scheme)
        return self._op.DEQUANTIZE(moved) if unpacking else moved

    def convolved(
        self, image: Value, weights: Value, rows: Window, columns: Window, padding: int
    ) -> Value:
        options: dict[str, Any] = {"padding": padding, "fused_activation_function": self.activation}
        for axis, window in (("h", rows), ("w", columns)):
            options |= {f"stride_{axis}": window.stride, f"dilation_{axis}_factor": window.dilation}
        return self._op.CONV_2D(image, weights, self.bias, **options)

    def stacked_weights(self) -> Value:
        def stacked(w: Array) -> Array:
            return w.transpose(4, 1, 2, 0, 3).reshape(self.channels, *w.shape[1:3], -1)

        return self.weights(stacked, 4)


def _padded(op: Patch, x: Value, shape: Shape, first: Margin, second: Margin = (0, 0)) -> Value:
    """`x` in a `shape` of rank 4, with margins along its two inner axes."""
    x = viewed(op, x, shape)
    return op.PAD(x, [(0, 0), first, second, (0, 0)]) if any((*first, *second)) else x


def _taken(op: Patch, x: Value, axis: int, places: range) -> Value:
    if places == range(x.dims[axis]):
        return x
    if places.step == 1:
        return sliced(op, x, axis, places.start, len(places))
    begin, end, steps = (
        [number if each == axis else other for each in range(4)]
        for number, other in ((places.start, 0), (places[-1] + 1, 0), (places.step, 1))
    )
    others = 15 - (1 << axis)
    return op.STRIDED_SLICE(x, begin, end, steps, begin_mask=others, end_mask=others)


def _stacked(op: Patch, frames: Value, offsets: Sequence[int], span: int, stride: int = 1) -> Value:
    """For each place of a window along axis 1, the frames at `offsets` side by side."""
    last = frames.dims[1] - span
    parts = [_taken(op, frames, 1, range(each, each + last + 1, stride)) for each in offsets]
    return op.CONCATENATION(*parts, axis=3) if parts[1:] else parts[0]


class _Volume(Rule):
    roots = ("CONV_3D",)
    stage = Stage.LEGALIZE
    materializations = ("RESHAPE",)

    def convolve(self, op: Patch, layer: _Layer) -> Value | None:
        """Build the result with the right elements in order, in any shape."""
        raise NotImplementedError

    def rewrite(self, op: Patch, node: Node) -> None:
        layer = _Layer(op, node)
        if result := self.convolve(op, layer):
            op.replace(layer.result, viewed(op, result, node.output.dims))


class AlongDepth(_Volume):
    """A kernel of one pixel sees each frame as one row of an image."""

    def convolve(self, op: Patch, layer: _Layer) -> Value | None:
        if not layer.height == layer.width == Window():
            return None
        batch, depth, height, width, channels = layer.x.dims
        image = viewed(op, layer.x, (batch, depth, height * width, channels))
        weights = layer.weights(lambda w: w[:, 0].transpose(3, 0, 1, 2), 4)
        return layer.convolved(image, weights, layer.depth, Window(), layer.padding)


class FramesAsBatch(_Volume):
    def convolve(self, op: Patch, layer: _Layer) -> Value:
        (batch, depth, height, width, channels), window = layer.x.dims, layer.depth
        x = _padded(op, layer.x, (batch, depth, height * width, channels), window.margin(depth))
        x = _stacked(op, x, window.offsets, window.span, window.stride)
        frames = viewed(op, x, (product(x.dims[:2]), height, width, x.dims[3]))
        weights = layer.stacked_weights()
        return layer.convolved(frames, weights, layer.height, layer.width, layer.padding)


class FramesAsRows(_Volume):
    """Put the frames below each other, with zeros between them. Some GPUs take no batch."""

    def convolve(self, op: Patch, layer: _Layer) -> Value:
        (batch, depth, height, width, channels), window = layer.x.dims, layer.depth
        rows, columns = layer.height, layer.width
        top, bottom = rows.margin(height)
        count = -(-(height + bottom) // rows.stride)
        pitch = count * rows.stride
        shape = batch, depth, height, width * channels
        x = _padded(op, layer.x, shape, window.margin(depth), (0, pitch - height))
        x = viewed(op, x, (*x.dims[:2], pitch * width, channels))
        x = _stacked(op, x, window.offsets, window.span, window.stride)
        shape = 1, product((*x.dims[:2], pitch)), width, x.dims[3]
        ends = top, max(rows.span - rows.stride - top, 0)
        image = _padded(op, x, shape, ends, columns.margin(width))
        y = layer.convolved(image, layer.stacked_weights(), rows, columns, Padding.VALID)
        y = viewed(op, y, (*x.dims[:2], count * columns.count(width), layer.channels))
        return _taken(op, y, 2, range(rows.count(height) * columns.count(width)))


class Transposed(_Volume):
    """Every `stride`-th frame of the result comes from the same taps, in one TRANSPOSE_CONV."""

    roots = ("CONV_3D_TRANSPOSE",)

    def convolve(self, op: Patch, layer: _Layer) -> Value:
        x, window, rows, columns = layer.x, layer.depth, layer.height, layer.width
        batch, depth, height, width, channels = require(x.static_shape, _DYNAMIC, x)
        sizes, stride = op.root.output.dims[1:4], window.stride
        counts = map(Window.count, (window, rows, columns), sizes)
        require(tuple(counts) == (depth, height, width), "its result does not fit its input")
        require(rows.dilation == columns.dilation == 1, "TRANSPOSE_CONV has no dilation")
        skipped = window.margin(sizes[0])[0]
        count, reach = -(-(skipped + sizes[0]) // stride), (window.span - 1) // stride
        x = _padded(op, x, (batch, depth, height * width, channels), (reach, count - depth))
        options = {"padding": layer.padding, "stride_h": rows.stride, "stride_w": columns.stride}
        shape, phases = [batch * count, *op.root.output.dims[2:]], []
        for phase in range(stride):
            taps = [tap for tap, offset in enumerate(window.offsets) if offset % stride == phase]
            offsets = [reach - window.offsets[tap] // stride for tap in taps or [0]]
            stack = _stacked(op, x, offsets, reach + 1)
            stack = viewed(op, stack, (batch * count, height, width, stack.dims[3]))
            if taps:
                weights = layer.weights(partial(_transposed_taps, taps), 3)
            else:
                weights = op.constant(np.zeros((layer.channels, rows.taps, columns.taps, channels)))
            phases.append(op.TRANSPOSE_CONV(shape, weights, stack, layer.bias, **options))
        y = op.CONCATENATION(*phases, axis=1) if phases[1:] else phases[0]
        y = viewed(op, y, (batch, count * stride, product(sizes[1:]), layer.channels))
        y = _taken(op, y, 1, range(skipped, skipped + sizes[0]))
        return op.call(Activation(layer.activation).name, y) if layer.activation else y


def _transposed_taps(taps: list[int], w: Array) -> Array:
    return w[taps].transpose(3, 1, 2, 0, 4).reshape(w.shape[3], *w.shape[1:3], -1)


PASSES = [
    Pass(
        "decompose_conv_3d",
        "Lower CONV_3D to CONV_2D, and CONV_3D_TRANSPOSE to TRANSPOSE_CONV.",
        *(AlongDepth, FramesAsBatch, FramesAsRows, Transposed),
    )
]
