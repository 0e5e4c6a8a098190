"""One view of the operators that have weights, output channels and a bias."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from circlepass.ir import Array, DType, Node, Value
from circlepass.ir.constants import is_stored, packed_form
from circlepass.ops import Window, names

LINEAR_LAYERS = names("BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED")
"""A factor on their first input, or on their result, can move to their other inputs."""


def is_fixed(weights: Value) -> bool:
    """Whether the file holds the weights, however they are packed."""
    return is_stored(packed_form(weights))


def has_computed_weights(layer: Node) -> bool:
    """Whether a FULLY_CONNECTED's weights are computed, other than by transposing fixed ones."""
    transpose = layer.input(1).made_by("TRANSPOSE")
    return not is_fixed(transpose.inputs[0] if transpose else layer.input(1))


@dataclass(frozen=True)
class Layer:
    """A layer from float32 to float32, with fixed weights and a constant or absent bias."""

    node: Node
    channels: int

    @staticmethod
    def of(node: Node | None, *ops: str, is_quantized: bool = False) -> Layer | None:
        """With `is_quantized`, read a quantized layer instead, which has no `bias_numbers`."""
        if node is None or node.op not in ops:
            return None
        if not (node.output.is_quantized if is_quantized else node.output.dtype is DType.FLOAT32):
            return None
        weights, unsized = node.inputs[1], Layer(node, 0)
        if not is_fixed(weights) or not weights.size or node.option("weights_format"):
            return None
        if weights.rank != (2 if node.op == "FULLY_CONNECTED" else 4):
            return None
        channels, bias = weights.dims[unsized.channel_axis], unsized.bias
        if bias and not (
            (bias.array is not None if is_quantized else bias.is_const) and bias.size == channels
        ):
            return None
        return Layer(node, channels) if unsized.source.dtype is node.output.dtype else None

    @property
    def source(self) -> Value:
        return self.node.inputs[2 if self.is_transposed else 0]

    @property
    def weights(self) -> Value:
        return self.node.inputs[1]

    @property
    def bias(self) -> Value:
        return self.node.input(3 if self.is_transposed else 2)

    @property
    def bias_numbers(self) -> Array:
        if not self.bias:
            return np.zeros(self.channels)
        return np.asarray(self.bias.const, np.float64).reshape(-1)

    @property
    def channel_axis(self) -> int:
        """The axis of the weights that runs over the output channels."""
        return 3 if self.node.op == "DEPTHWISE_CONV_2D" else 0

    @property
    def is_transposed(self) -> bool:
        return self.node.op == "TRANSPOSE_CONV"


@dataclass(frozen=True, kw_only=True)
class TransposedWindow(Window):
    """One axis of a TRANSPOSE_CONV, whose window slides over the result. That holds `size` rows
    from `start` on, of all that the filter reaches."""

    inputs: int
    size: int
    start: int = 0

    @staticmethod
    def both_of(node: Node) -> list[TransposedWindow] | None:
        """The height and the width, if they are fixed and LiteRT accepts them."""
        sizes, kernel, source = node.inputs[0].ints, node.inputs[1].shape, node.inputs[2]
        if not (sizes and kernel and source.size and source.shape) or sizes != node.output.shape:
            return None
        axes = [
            TransposedWindow(kernel[n], node.option(name), inputs=source.shape[n], size=sizes[n])
            for n, name in ((1, "stride_h"), (2, "stride_w"))
        ]
        if not all(axis.stride > 0 and axis.leads_back(node.option("padding")) for axis in axes):
            return None
        return [replace(axis, start=axis.natural_start) for axis in axes]

    @property
    def excess(self) -> int:
        return len(self.reads(range(self.inputs), self.size)) - self.size

    @property
    def natural_start(self) -> int:
        return max(0, self.excess // 2)

    def leads_back(self, padding: int) -> bool:
        """Whether a convolution of the result with this padding has the size of the input."""
        return Window.of(self.taps, self.stride, padding).count(self.size) == self.inputs

    @property
    def filter_margins(self) -> tuple[int, int]:
        """The zeros before and after the filter that make `start` the natural one."""
        end = self.excess - self.start
        return max(0, end - self.start - 1), max(0, self.start - end)
