"""Takes the zero point out of a layer's uint8 weights, since kernels for int8 ignore it.

Less their zero point the weights need nine bits, but in most channels they fit eight.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from circlepass.ir import Array, DType, Node, Quantization, Value
from circlepass.ops import LAYERS, data
from circlepass.ops.quantization import quant_params
from circlepass.passes.common.integer_forms import signed
from circlepass.rewrite import Patch, require

_LOWEST, _HIGHEST = -128, 127
_TRIED_WEIGHTS = 1 << 12
"""The search for a channel's scale rounds about this many weights in all."""
_FEWEST_SCALES, _WIDEST_SCALE = 16, 1.25
_LAYER_ERROR, _CHANNEL_ERROR = 0.009, 0.04
"""Rounding may change the weights by these shares. More would stand out from 8-bit noise."""


def has_shifted_weights(node: Node) -> bool:
    """Whether a layer's weights would have a zero point as int8."""
    params = quant_params(node.input(1)) if node.op in LAYERS - {"BATCH_MATMUL"} else None
    return params is not None and signed(params).zero != 0


class ShiftedWeights:
    """The weights of such a layer. Raises a MatchFailure unless they are a dense constant."""

    def __init__(self, layer: Node) -> None:
        self._layer, self._weights = layer, layer.inputs[1]
        self._axis = 3 if layer.op == "DEPTHWISE_CONV_2D" else 0
        stored, params = self._weights.array, quant_params(self._weights)
        is_plain = stored is not None and stored.size and stored.ndim > max(self._axis, 1)
        require(is_plain, "the weights have a zero point, and are no dense constant", self._weights)
        assert stored is not None and params is not None
        self._scale, self._steps = params.scale, stored - np.int16(params.zero)
        self._rows = np.moveaxis(self._steps, self._axis, 0).reshape(stored.shape[self._axis], -1)
        self._outside = np.flatnonzero((_rounded(self._rows) != self._rows).any(1))
        """The channels that do not fit."""

    @cached_property
    def _factors(self) -> Array:
        """By how much each channel's scale has to grow."""
        factors = np.ones(len(self._rows))
        factors[self._outside] = [*map(_best_factor, self._rows[self._outside])]
        return factors

    @cached_property
    def is_exact(self) -> bool:
        """Whether they fit, or else are so coarse when rounded that they have to be split."""
        if not self._outside.size:
            return True
        is_grouped = self._layer.op.endswith("2D") and self._depth != data(self._layer).dims[-1]
        if self._axis or is_grouped or not data(self._layer).size:
            return False
        rows, sizes = self._rows[self._outside], np.square(self._rows, dtype=np.float32).sum(1)
        errors = _squared_errors(rows, self._factors[self._outside])
        is_coarse = errors.sum() > _LAYER_ERROR**2 * sizes.sum()
        return bool(is_coarse or (errors > _CHANNEL_ERROR**2 * sizes[self._outside]).any())

    @property
    def _depth(self) -> int:
        return int(self._steps.shape[-1])

    def operands(self, op: Patch, x: Value) -> dict[Value, Value]:
        """What takes the place of the layer's operands. `x` is its input as int8."""
        source = data(self._layer)
        return self._split(op, x) if self.is_exact else {source: x} | self._requantized(op)

    def _split(self, op: Patch, x: Value) -> dict[Value, Value]:
        """Repeat each input channel that has a weight beyond int8, to take the rest of it."""
        if self._outside.size and self._layer.op == "FULLY_CONNECTED" and x.dims[-1] != self._depth:
            x = op.RESHAPE(x, [-1, self._depth])
        inputs, kernels, rest = [x], [_rounded(self._steps)], self._steps - _rounded(self._steps)
        while (places := np.flatnonzero(rest.reshape(-1, self._depth).any(0))).size:
            inputs.append(op.GATHER(x, places.astype(np.int32), axis=len(x.dims) - 1))
            kernels.append(_rounded(rest[..., places]))
            rest = rest - _rounded(rest)
        joined = op.CONCATENATION(*inputs, axis=len(x.dims) - 1) if len(inputs) > 1 else x
        kernel = op.constant(np.concatenate(kernels, -1), DType.INT8, Quantization.of(self._scale))
        return {data(self._layer): joined, self._weights: kernel}

    def _requantized(self, op: Patch) -> dict[Value, Value]:
        """Give each channel a scale. One that fits keeps its own, and its values."""
        layer, factors = self._layer, self._factors
        along = [-1 if axis == self._axis else 1 for axis in range(self._steps.ndim)]
        scheme = Quantization.of(self._scale * factors, 0, self._axis)
        kernel = _rounded(self._steps / factors.reshape(along))
        made = {self._weights: op.constant(kernel, DType.INT8, scheme)}
        if bias := layer.input(3 if layer.op == "TRANSPOSE_CONV" else 2):
            offsets, source = bias.array, quant_params(data(layer))
            is_plain = offsets is not None and offsets.size == factors.size
            require(is_plain, "the bias is no constant with a number for each channel", bias)
            assert offsets is not None and source is not None
            steps = np.rint(offsets.ravel() / factors)
            made[bias] = op.constant(
                steps, bias.dtype, Quantization.of(source.scale * scheme.scale)
            )
        return made


def _rounded(steps: Array) -> Array:
    whole = np.rint(steps) if steps.dtype.kind == "f" else steps
    return np.asarray(np.clip(whole, _LOWEST, _HIGHEST))


def _squared_errors(rows: Array, factors: Array) -> Array:
    """A layer's inputs have a mean about as large as their spread, and it meets the errors' sum."""
    errors = _rounded(rows / factors[:, None]) * factors[:, None] - rows
    return np.asarray(np.square(errors).sum(1) + np.square(errors.sum(1)))


def _best_factor(row: Array) -> float:
    """A little clipping may beat the scale that spans the channel, and so may a coarser scale."""
    spanning = max(row.min() / _LOWEST, row.max() / _HIGHEST)
    count = max(_TRIED_WEIGHTS // row.size, _FEWEST_SCALES)
    clipping = np.linspace(1, spanning, _FEWEST_SCALES)
    factors = np.array([*clipping, *np.linspace(spanning, _WIDEST_SCALE * spanning, count)])
    return float(factors[_squared_errors(row, factors).argmin()])
