"""A shift after an INT16 FULLY_CONNECTED moves into its integer bias."""

import numpy as np

from circlepass.ir import Array, DType, Quantization
from circlepass.ir.constants import is_stored
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, ops, require
from circlepass.rewrite import MatchFailure, Numbers, Stage


def _scales(value: Value, count: int) -> Array:
    """One for all of `count` channels, or one for each."""
    scheme = value.quantization
    if scheme is None or scheme.details or scheme.zero_point.any():
        raise MatchFailure("this value is not quantized around 0", value)
    fits = scheme.scale.size in (1, count) and (scheme.scale > 0).all()
    require(fits, "this value has no usable scale for each channel", value)
    return scheme.scale.astype(np.float64)


def _real_vector(value: Value, count: int) -> Array:
    codes = value.array
    if codes is None or not codes.size == count == (codes.shape or (1,))[-1]:
        raise MatchFailure("this is not one constant for each channel", value)
    return np.asarray(codes.reshape(-1) * _scales(value, count))


class FuseInt16Shift(Pattern):
    stage = Stage.SIMPLIFY
    numbers = Numbers.QUANTIZED
    lossy = "in INT16, the layer's result is no longer rounded and clamped before the ADD"

    def pattern(self, x: Expr, weights: Expr, addend: Expr) -> Expr:
        layer = ops.FULLY_CONNECTED(x.where(dtype="int16"), weights.where(lambda v: v.size), ...)
        return ops.ADD(layer.named("layer"), addend.where(is_stored)).where(dtype="int16")

    def replacement(self, op: Patch, layer: Node, x: Value, weights: Value, addend: Value) -> Value:
        result, bias, units = op.root.output, layer.input(2), (weights.shape or ())[0]
        _scales(result, 1)  # The kernel needs that of its result too.
        scales = _scales(x, 1) * _scales(weights, units)
        shift = _real_vector(addend, units) + (_real_vector(bias, units) if bias else 0)
        dtype = bias.dtype if bias else DType(layer.option("quantized_bias_type") or DType.INT64)
        codes = np.rint(shift / scales)
        fits = np.abs(codes).max() < 2 ** (min(dtype.bits or 0, 40) - 1)
        require(fits, "the new bias would overflow the accumulator", addend)
        return op.clone(
            layer,
            [x, weights, op.constant(codes, dtype, Quantization.of(scales))],
            like=Value(DType.INT16, layer.output.shape, None, result.quantization),
            fused_activation_function=op.take_activation(op.root),
        )
