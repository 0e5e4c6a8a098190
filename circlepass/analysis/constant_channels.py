"""Finds the channels that hold one number everywhere, whatever the model's inputs are.

A tensor's levels have an entry for each channel: that number, or NaN where it varies. A quantized
level is counted in steps from the zero point, and is known only if all kernels round to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from circlepass.analysis.layers import Layer
from circlepass.ir import Activation, Array, DType, Node, Value
from circlepass.ir.constants import packed_form
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import CLAMPS, VIEWS, compute, names, reduced_count, windows_of
from circlepass.ops.evaluation import Undefined
from circlepass.ops.integer_kernels import is_bit_exact, run_kernel
from circlepass.ops.quantization import QuantParams, quant_params

FILTERING = names("CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED TRANSPOSE_CONV")

_COPYING = VIEWS | names(
    "AVERAGE_POOL_2D CONCATENATION MAX_POOL_2D MIRROR_PAD REDUCE_MAX REDUCE_MIN "
    "RESIZE_NEAREST_NEIGHBOR TRANSPOSE"
)
_ZERO_KEEPING = names(
    "ABS ADD HARD_SWISH LEAKY_RELU MUL PAD QUANTIZE RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 SUB"
)
"""From zeros, each kernel gives exactly zero."""
_CONTINUOUS = _ZERO_KEEPING - {"PAD", "QUANTIZE"} | names(
    "ELU GELU LOGISTIC MAXIMUM MINIMUM NEG SQUARE TANH"
)
"""These do not magnify the last bits, in which kernels differ."""
_SLACK = 1 / 64
"""The part of a step by which kernels with shorter multipliers may miss."""
_GLIMPSE = 16
"""So many weights of a filter or a column are enough to tell that nearly any is alive."""
_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Filters:
    """The weights of a layer, which are stored element by element."""

    layer: Layer
    rows: Array
    """They are [filters, taps, input channels], as they are stored."""
    zero: int
    scales: Array
    """There is one for each filter."""

    @staticmethod
    def of(node: Node) -> Filters | None:
        is_quantized = node.op in FILTERING and node.output.is_quantized
        layer = Layer.of(node, *FILTERING, is_quantized=is_quantized)
        if layer is None or (node.activation and node.activation not in CLAMPS):
            return None
        stored = packed_form(layer.weights)
        if (array := stored.array) is None or array.nbytes > MAX_FOLDED_BYTES:
            return None
        depth = 1 if layer.channel_axis else array.shape[-1]
        rows = np.moveaxis(array, layer.channel_axis, 0).reshape(layer.channels, -1, depth)
        if (scheme := stored.quantization) is None or not stored.is_quantized:
            is_float = stored.dtype.is_float and not is_quantized
            return Filters(layer, rows, 0, np.ones(len(rows))) if is_float else None
        is_along = scheme.scale.size == len(rows) and scheme.axis == layer.channel_axis
        if scheme.details or not (scheme.per_tensor or is_along):
            return None
        if is_quantized and not (quant_params(layer.source) and quant_params(node.output)):
            return None
        # Kernels disagree on whether other weights have a zero point.
        has_zero = stored.dtype is node.output.dtype is DType.UINT8 and scheme.zero_point.size == 1
        if not has_zero and (stored.dtype is not DType.INT8 or scheme.zero_point.any()):
            return None
        scales = np.broadcast_to(scheme.scale.astype(np.float64), len(rows))
        return Filters(layer, rows, int(scheme.zero_point[0]) if has_zero else 0, scales)

    @property
    def pads(self) -> bool:
        """Whether some taps may miss the input."""
        node = self.layer.node
        if node.op == "FULLY_CONNECTED":
            return False
        return self.layer.is_transposed or any(each.pads is None for each in windows_of(node))

    @property
    def bias(self) -> Array:
        """A quantized layer's is in the unit of its sums."""
        if self.layer.bias and self.layer.node.output.is_quantized:
            return np.asarray(self.layer.bias.array, np.float64).reshape(-1)
        return self.layer.bias_numbers

    def factors(self, columns: Array) -> Array:
        """What a level of 1 in each of these input channels adds to each sum."""
        return np.asarray(self._in_sums(self.rows[:, :, columns]).sum(1))

    def unread(self) -> Array:
        """Which input channels have only zeros for weights."""
        found = (self.rows[:_GLIMPSE] == self.zero).all((0, 1))
        found[found] = (self.rows[:, :, found] == self.zero).all((0, 1))
        return np.asarray(found)

    def levels(self, inputs: Array | None = None) -> Array:
        """The levels of the result. Only a depthwise layer takes those of its `inputs`."""
        is_unbounded = inputs is None and not self.layer.node.output.is_quantized
        if is_unbounded and self.rows[:, 0, :_GLIMPSE].any(1).all():
            return np.full(len(self.rows), np.nan)
        found = self._levels(slice(None), _GLIMPSE, inputs)
        if (known := ~np.isnan(found)).any() and self.rows.shape[2] > _GLIMPSE:
            found[known] = self._levels(known, None, inputs)
        return found

    def _in_sums(self, rows: Array, chosen: Array | slice = slice(None)) -> Array:
        steps = rows.astype(np.float64) - self.zero
        is_integer = self.layer.node.output.is_quantized
        return steps if is_integer else np.asarray(steps * self.scales[chosen, None, None])

    def _levels(self, chosen: Array | slice, depth: int | None, inputs: Array | None) -> Array:
        """A channel is constant if its least and its greatest sum give the same result."""
        node, source = self.layer.node, quant_params(self.layer.source)
        limits = np.subtract(source.limits, source.zero) if source else (-_LARGEST, _LARGEST)
        low, high = limits
        if inputs is not None:
            low, high = (np.where(np.isnan(inputs), each, inputs) for each in limits)
            if self.pads:
                low, high = np.minimum(low, 0), np.maximum(high, 0)
        with np.errstate(all="ignore"):
            rows = self._in_sums(self.rows[chosen, :, :depth], chosen)
            up, down = np.maximum(rows, 0).sum((1, 2)), np.minimum(rows, 0).sum((1, 2))
            sums = self.bias[chosen] + np.stack([up * low + down * high, up * high + down * low])
            if source is not None:
                sums = self._requantized(sums, source.scale * self.scales[chosen])
            found = _settled(node.output, sums, node.activation)
        if self.layer.is_transposed:  # Older kernels ignore its fused activation.
            found[found != _settled(node.output, sums)] = np.nan
        return found

    def _requantized(self, sums: Array, scales: Array) -> Array:
        """Bounds on the steps that kernels make of these sums. They may round twice."""
        result = quant_params(self.layer.node.output)
        assert result is not None
        ratios = scales / result.scale
        steps = sums * ratios
        error = np.where(ratios < 0.5, ratios, 0) + _SLACK + np.abs(steps) * 2**-14
        # Sums overflow, and multipliers underflow.
        is_safe = (np.abs(sums) * np.maximum(2 * ratios, 1) < 2**31).all(0) & (ratios >= 0)
        return np.where(is_safe, _widened(steps, error * (sums != 0)), np.nan)


def stored_levels(constant: Value, axis: int | None) -> Array:
    """The levels of a constant along `axis`. Without an axis, there is one for all of it."""
    params = quant_params(constant)
    array = constant.array if params else constant.const
    if array is None or not array.size or array.dtype.kind not in "fiu":
        return np.array([np.nan])
    rows = (array[None] if axis is None else np.moveaxis(array, axis, 0)).astype(np.float64)
    rows = rows.reshape(len(rows), -1) - (params.zero if params else 0)
    return np.where((rows == rows[:, :1]).all(1), rows[:, 0], np.nan)


def passed_levels(node: Node, operands: Sequence[Array]) -> Array:
    """The levels after an operator that keeps channels apart, from those of its data."""
    levels, result = np.stack(np.broadcast_arrays(*operands)), node.output
    found = np.full(levels.shape[1], np.nan)
    tensors = [*node.inputs[: len(levels)], result]
    if np.isnan(levels).all() or (node.activation and node.activation not in CLAMPS):
        return found
    if not all(each.dtype is DType.FLOAT32 or quant_params(each) for each in tensors):
        return found
    params = [quant_params(each) for each in tensors]
    is_float, is_rescaled = not any(params), len(set(params)) > 1
    if node.op in _COPYING or (is_float and node.op in ("MEAN", "RESIZE_BILINEAR")):
        is_plain = not is_rescaled and not (node.op == "CONCATENATION" and node.activation)
        return _settled(result, levels, node.activation) if is_plain else found
    if is_rescaled and node.op in ("PAD", "RELU6"):  # Some of their kernels do not rescale.
        return found
    if node.op == "DEQUANTIZE" and params[0]:
        return np.asarray(levels[0] * params[0].scale)
    if node.op == "MEAN" and params[0] and params[-1]:
        return _mean(node, levels[0], params[0], params[-1])
    if node.op == "QUANTIZE" and params[-1] and not params[0]:
        steps = levels / params[-1].scale
        found = _settled(result, _widened(steps, _SLACK))
        found[np.abs(steps[0]) > 2**30] = np.nan
    elif is_float and node.op in _CONTINUOUS:
        found = _settled(result, compute(node.op, node.options, *levels)[None])
    elif all(params) and node.op in _CONTINUOUS | {"QUANTIZE"} and is_bit_exact(node):
        with suppress(Undefined):
            found = _by_kernel(node, levels, [each for each in params if each])
    if node.op in _ZERO_KEEPING:
        found[(levels == 0).any(0) if node.op == "MUL" else (levels == 0).all(0)] = 0
    elif node.op == "PRELU":
        found[levels[0] == 0] = 0
    return found


def _by_kernel(node: Node, levels: Array, params: list[QuantParams]) -> Array:
    """The result of LiteRT's own kernel, where that of real arithmetic is clearly the same."""
    *sources, result = params
    steps = np.nan_to_num(levels).astype(np.int64)
    pairs = list(zip(steps, sources, strict=True))
    exact = run_kernel(node, [each + own.zero for each, own in pairs]) - result.zero
    numbers = [each * own.scale for each, own in pairs]
    real = numbers[0] if node.op == "QUANTIZE" else compute(node.op, node.options, *numbers)
    # For two operators, XNNPACK has only 8 bits after a multiplier's point.
    ratio = max(each.scale for each in sources) / result.scale
    error = 2**-9 if node.op in ("LEAKY_RELU", "QUANTIZE") else ratio * 2**-19
    bounds = _widened(real[None] / result.scale, _SLACK + error * np.abs(levels).sum(0))
    found = _settled(node.output, bounds)
    return np.where(found == exact, found, np.nan)


def _mean(node: Node, levels: Array, source: QuantParams, result: QuantParams) -> Array:
    ratio = source.scale / result.scale
    error = _SLACK + 2 * ratio / max(reduced_count(node), 1)
    bounds = [_widened(levels[None] * ratio, error * (levels != 0))]
    if node.option("keep_dims"):  # One kernel rescales the integers and the zero point apart.
        stored, offset = levels[None] + source.zero, source.zero * ratio
        offsets = [np.rint(offset - _SLACK), np.rint(offset + _SLACK)]
        bounds += [_widened(stored * ratio, error * (stored != 0)) - each for each in offsets]
    return _settled(node.output, np.concatenate(bounds))


def _widened(steps: Array, error: Array | float) -> Array:
    return np.concatenate([steps - error, steps + error])


def _settled(value: Value, bounds: Array, activation: int = 0) -> Array:
    """The level where all rows of `bounds` come to the same, once clamped and rounded."""
    params = quant_params(value)
    clamp = np.array(CLAMPS.get(Activation(activation), (-np.inf, np.inf)))
    if params is None:
        bounds = np.where(np.isfinite(bounds), bounds, np.nan).clip(*clamp)
        bounds[np.abs(bounds) > _LARGEST] = np.nan
    else:
        # Kernels may round the activation's own bounds either way.
        clamped = _widened(bounds.clip(*clamp / params.scale), 1e-3)
        bounds = np.rint(clamped).clip(*np.subtract(params.limits, params.zero))
    return np.where((bounds == bounds[0]).all(0), bounds[0], np.nan)
