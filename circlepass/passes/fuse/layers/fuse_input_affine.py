"""A scale or a shift of each input feature moves into the layers that read it."""

import numpy as np

from circlepass.analysis.affine import IMMODERATE, SCALES, SHIFTS, AffineStep, is_moderate
from circlepass.analysis.layers import Layer
from circlepass.analysis.precision import RAW_UNIT, is_raw, require_precision
from circlepass.ir import Array, Node, Shape, Value
from circlepass.ops import windows_of
from circlepass.rewrite import Pass, Patch, Rule, require
from circlepass.rewrite.weights import rebuilt, scaled

MAX_READERS = 8
_MAX_DEFAULT_WEIGHTS = 1 << 20
"""Beside more weights than this the step costs nothing, and new weights must stay in memory."""
_NOT_PLAIN = "the next layer's weights are quantized or sparse"
"""A dynamic-range layer quantizes its input, and only a power of two leaves that the same."""


def reader(node: Node, value: Value, *ops: str, shape: Shape | None = None) -> Layer | None:
    """`node` as a layer whose input features are the last axis of `value`."""
    layer = Layer.of(node, *ops)
    if layer is None or layer.source is not value or not value.shape:
        return None
    return layer if layer.weights.dims[-1] == (shape or value.shape)[-1] else None


class FuseIntoReaders(Rule):
    def __init__(self, kind: str = "FULLY_CONNECTED", only_on_request: bool = False) -> None:
        self.kind, self.only_on_request = kind, only_on_request

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        result = node.output
        if result.is_visible or node.activation or not 0 < len(result.users) <= MAX_READERS:
            return None
        # A scalar moves into the weights however a layer groups a resized input's features.
        shape = result.declared_shape
        layers = [each for n in result.users if (each := reader(n, result, self.kind, shape=shape))]
        step = AffineStep.of(node) if len(layers) == len(result.users) else None
        if step is None or step.negates or not shape:
            return None
        size = sum(layer.weights.size or 0 for layer in layers)
        if size > _MAX_DEFAULT_WEIGHTS and not self.only_on_request:
            return None
        if (numbers := step.along_channels(-1, shape[-1])) is None:
            return None
        for layer in layers:
            flattens = self.kind == "FULLY_CONNECTED" and not layer.node.option("keep_num_dims")
            keeps_rank = flattens or step.source.shape == result.shape
            require(keeps_rank, "the constant raises the rank of the layer's result", step.constant)
            op.replace(layer.node.output, self.fused(op, layer, step.source, numbers))
        return None

    def fused(self, op: Patch, layer: Layer, x: Value, numbers: Array) -> Value:
        raise NotImplementedError


class ScaleIntoWeights(FuseIntoReaders):
    roots = SCALES

    def fused(self, op: Patch, layer: Layer, x: Value, numbers: Array) -> Value:
        require(is_moderate(numbers), IMMODERATE)
        is_power_of_two = (numbers == numbers[0]).all() and np.frexp(numbers[0])[0] == 0.5
        require(layer.weights.is_const or is_power_of_two, _NOT_PLAIN)
        return rebuilt(op, layer, x, scaled(op, layer.weights, numbers, -1))


class ShiftIntoBias(FuseIntoReaders):
    roots = SHIFTS

    def fused(self, op: Patch, layer: Layer, x: Value, numbers: Array) -> Value:
        result, weights = layer.node.output, require(layer.weights.const, _NOT_PLAIN)
        if weights.ndim == 4:
            is_padded = any(each.pads is None for each in windows_of(layer.node))
            require(not is_padded, "the convolution's padding would have to be shifted too")
            numbers = np.tile(numbers, weights.shape[1] * weights.shape[2])
            weights = weights.reshape(layer.channels, -1)
        # Small weights are no excuse: a norm or another layer may scale the result up.
        require_precision(numbers, result)
        products = weights * numbers.astype(np.float32)
        terms = np.maximum(np.linalg.norm(products, axis=1), np.abs(products.sum(1)))
        require_precision(terms, result)
        if is_raw(x) and not self.only_on_request:
            require_precision(terms, result, abs(layer.bias_numbers).max(), RAW_UNIT)
        if self.only_on_request and layer.weights.producer is None:
            # As luci does, leave the product to fold_fully_connected.
            bias = op.FULLY_CONNECTED(numbers, layer.weights, layer.bias, keep_num_dims=True)
            return rebuilt(op, layer, x, bias=bias)
        return rebuilt(
            op, layer, x, bias=layer.bias_numbers + np.einsum("nk,k->n", weights, numbers)
        )


PASSES = [
    Pass(
        "fuse_add_to_fullyconnected_bias",
        "Fold a shift of each input feature into the bias of the FULLY_CONNECTED after it, unless "
        "the sum would lose digits.",
        ShiftIntoBias(only_on_request=True),
        ShiftIntoBias(),
    ),
    Pass(
        "fuse_mul_to_fullyconnected_weights",
        "Fold a scale of each input feature into the weights of the FULLY_CONNECTED after it.",
        ScaleIntoWeights(only_on_request=True),
        ScaleIntoWeights(),
    ),
    Pass(
        "fuse_add_to_conv_bias",
        "Fold a shift of each input channel into the bias of the CONV_2D after it, unless that "
        "pads or the sum would lose digits.",
        ShiftIntoBias("CONV_2D"),
    ),
    Pass(
        "fuse_mul_to_conv_weights",
        "Fold a scale of each input channel into the weights of the CONV_2D after it.",
        ScaleIntoWeights("CONV_2D"),
    ),
]
