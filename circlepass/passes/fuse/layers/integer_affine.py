"""Scales and shifts after an integer layer move into its weights' scales and its bias.

Each tensor on the way also clamps, to its quantized range. What the last range does not take over
of that stays, as a MAXIMUM and a MINIMUM with a bound for each channel.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from circlepass.analysis.affine import SCALES, SHIFTS, AffineStep, QuantizedStep, chain
from circlepass.analysis.layers import Layer
from circlepass.analysis.ranges import real_bounds
from circlepass.ir import Activation, Array, DType, Node, Quantization, Value
from circlepass.ops import CLAMPS
from circlepass.ops.quantization import QuantParams, quant_params
from circlepass.passes.common.route import Route
from circlepass.rewrite import MatchFailure, Numbers, Patch, Rule, require
from circlepass.rewrite.weights import scaled

LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_MAX_STEPS = 4
_BIAS_BITS = {DType.INT32: 30, DType.INT64: 39}
"""A bias of this many bits leaves the accumulator room for the products."""


@dataclass(frozen=True)
class _Result:
    """For each channel: the layer's own result times `scale` plus `shift`, within `bounds`."""

    scale: Array
    shift: Array
    bounds: Array

    def after(self, step: AffineStep, numbers: Array) -> _Result:
        factor = np.full_like(numbers, -1 if step.negates else 1) if step.is_shift else numbers
        require(factor.all(), "a channel is multiplied by 0", step.constant)
        addend = numbers * step.is_shift
        bounds = np.sort(self.bounds * factor + addend, axis=0)
        return _Result(self.scale * factor, self.shift * factor + addend, bounds)

    def within(self, low: float, high: float) -> _Result:
        return replace(self, bounds=self.bounds.clip(low, high))


class FuseOnIntegers(Rule):
    """Takes the steps right after one of `layers`. Given `kinds`, each must occur, and no other."""

    numbers = Numbers.REQUANTIZED

    def __init__(self, layers: Collection[str] = LAYERS, *kinds: frozenset[str]) -> None:
        self.layers, self.kinds = layers, set(kinds)
        self.roots = frozenset().union(*kinds or (SCALES, SHIFTS)) - {"DIV"}

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        params = quant_params(node.output) if node.output.is_quantized else None
        if params is None or not (steps := chain(node, _MAX_STEPS, QuantizedStep)):
            return None
        if self.kinds and self.kinds != {SHIFTS if each.is_shift else SCALES for each in steps}:
            return None
        route = Route.of_moves(steps[0].source)
        layer = Layer.of(route.start.producer, *self.layers, is_quantized=True)
        if layer is None or node.output.shape != steps[0].source.shape:
            return None
        if len({(each.dtype, each.quantization) for each in route.values}) > 1:
            return None
        if (result := self.followed(layer, route, steps)) is None:
            return None
        # Older kernels ignore the fused activation of TRANSPOSE_CONV.
        is_disputed = layer.is_transposed and layer.node.activation
        require(not is_disputed, "runtimes disagree on its RELU")
        activation = Activation.NONE if layer.is_transposed else node.activation
        clamps = _clamps(op, result, params, real_bounds(params, activation))
        if clamps and QuantizedStep.of(node.output.sole_user):
            return None  # They would stand between the layer and that step.
        require(
            len(clamps) < len(steps),
            "intermediate ranges clamp: see the lossy fuse_past_saturation",
        )
        for each in (layer.node, *(step.node for step in steps)):
            op.take_activation(each)
        like = Value(params.dtype, layer.node.output.shape, None, node.output.quantization)
        inputs = _operands(op, layer, result, params)
        value = op.clone(layer.node, inputs, like=like, fused_activation_function=int(activation))
        for kind, bound in clamps:
            value = op.call(kind, value, bound, like=like)
        return route.followed(op, value)

    def followed(self, layer: Layer, route: Route, steps: Sequence[AffineStep]) -> _Result | None:
        ones = np.ones(layer.channels)
        result = _Result(ones, 0 * ones, np.outer(self.bounds(layer.node), ones))
        for step in steps:
            if (numbers := step.along_channels(route.channel_axis, layer.channels)) is None:
                return None
            result = result.after(step, numbers).within(*self.bounds(step.node))
        return result

    def bounds(self, node: Node) -> tuple[float, float]:
        params = require(quant_params(node.output), "this value has no usable scale", node.output)
        return real_bounds(params, node.activation)


class PastSaturation(FuseOnIntegers):
    """Fold scales and shifts into an integer layer, also where the ranges on the way saturate."""

    name = "fuse_past_saturation"
    lossy = "a layer's result is no longer clamped to its own range before it is scaled or shifted"

    def bounds(self, node: Node) -> tuple[float, float]:
        """Return only an activation's bounds, also of one that a converter left to the range."""
        low, high = super().bounds(node)
        if node.activation in CLAMPS:
            return CLAMPS[Activation(node.activation)]
        return (0 if low == 0 else -np.inf), (0 if high == 0 else np.inf)


class Int16Shift(PastSaturation):
    """Folds only on int16, as luci does."""

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        return super().rewrite(op, node) if node.output.dtype is DType.INT16 else None


def _clamps(
    op: Patch, result: _Result, params: QuantParams, own: tuple[float, float]
) -> list[tuple[str, Value]]:
    """Return the clamps that the new layer's `own` bounds leave to do, by more than rounding."""
    bounds = params.nearest(result.bounds)
    gaps = np.abs(bounds - params.nearest(own)[:, None]).max(1)
    # Two ranges that were calibrated alike lie up to a step apart, to represent 0 exactly.
    return [
        (kind, op.constant(integers, params.dtype, params.quantization))
        for kind, integers, gap in zip(("MAXIMUM", "MINIMUM"), bounds, gaps, strict=True)
        if gap > 1
    ]


def _operands(op: Patch, layer: Layer, result: _Result, params: QuantParams) -> list[Value]:
    """The weights keep their quantized values, and only the bias is requantized."""
    weights = layer.weights
    source = require(quant_params(layer.source), "the input has no single scale")
    old_steps = _bias_steps(layer, source, weights)
    if (result.scale != result.scale[0]).any():
        weights = _by_channel(layer)
    if (result.scale != 1).any():
        weights = scaled(op, weights, result.scale, layer.channel_axis)
    steps = _bias_steps(layer, source, weights)
    ratios = steps / params.scale
    can_rescale = ratios.min() > 2**-31 and ratios.max() < 1
    require(can_rescale, "kernels cannot rescale the sums by so much")
    old = np.asarray(layer.bias.array).reshape(-1) * old_steps if layer.bias else 0
    integers = np.rint((old * result.scale + result.shift) / steps)
    usual = DType.INT64 if params.is_wide else DType.INT32
    dtype = (
        layer.bias.dtype if layer.bias else DType(layer.node.option("quantized_bias_type") or usual)
    )
    fits = np.abs(integers).max() < 2 ** _BIAS_BITS.get(dtype, 0)
    require(fits, "the new bias would overflow the accumulator")
    bias = op.constant(integers, dtype, Quantization.of(steps))
    if layer.is_transposed:
        return [layer.node.inputs[0], weights, layer.source, bias]
    return [layer.source, weights, bias]


def _bias_steps(layer: Layer, source: QuantParams, weights: Value) -> Array:
    """What 1 in the sum stands for. Kernels ignore the scale that a bias declares."""
    scheme = weights.quantization
    if scheme is None or scheme.details or not scheme.scale.min(initial=np.inf) > 0:
        raise MatchFailure("the weights have no usable scales", weights)
    is_along = scheme.scale.size == layer.channels and scheme.axis == layer.channel_axis
    require(scheme.per_tensor or is_along, "the weights have no usable scales", weights)
    return source.scale * scheme.scale.astype(np.float64)


def _by_channel(layer: Layer) -> Value:
    """The same weights with a scale for each channel, which only symmetric int8 can have."""
    weights, scheme = layer.weights.detached(), layer.weights.quantization
    if scheme and scheme.per_tensor and weights.dtype is DType.INT8 and not scheme.zero_point.any():
        scales = np.repeat(scheme.scale, layer.channels)
        weights.quantization = Quantization.of(scales, axis=layer.channel_axis)
    return weights
