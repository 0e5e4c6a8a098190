"""A shift after an INT16 FULLY_CONNECTED moves into its integer bias."""

import numpy as np

from circlepass.ir import Array, DType, Node, Quantization, Value
from circlepass.match import anything, fill, ops
from circlepass.rewrite import Numbers, Patch, Rule, require


def _scales(value: Value, count: int) -> Array | None:
    """One for each of `count` channels, if `value` is quantized around 0 in that way."""
    quantization = value.quantization
    if quantization is None or quantization.details or quantization.zero_point.any():
        return None
    if quantization.scale.size not in (1, count) or not (quantization.scale > 0).all():
        return None
    return quantization.scale.astype(np.float64)


def _real_vector(value: Value, count: int) -> Array | None:
    codes, scales = value.array, _scales(value, count)
    if codes is None or scales is None or not codes.size == count == (codes.shape or (1,))[-1]:
        return None
    return np.asarray(codes.reshape(-1) * scales)


class FuseInt16Shift(Rule):
    roots = ("ADD",)
    numbers = Numbers.QUANTIZED
    lossy = "in INT16, the layer's result is no longer rounded and clamped before the ADD"

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if node.output.dtype is not DType.INT16:
            return None
        for product, addend in fill(ops.FULLY_CONNECTED, anything).with_commutative_args_of(node):
            layer = product.producer
            if layer is None or addend.buffer is None or not layer.inputs[1].size:
                continue
            x, weights, bias = layer.inputs[0], layer.inputs[1], layer.input(2)
            units = (weights.shape or ())[0]
            x_scale, weight_scales = _scales(x, 1), _scales(weights, units)
            shift = _real_vector(addend, units)
            old = _real_vector(bias, units) if bias else np.zeros(units)
            if x_scale is None or weight_scales is None or shift is None or old is None:
                continue
            if x.dtype is not DType.INT16 or _scales(node.output, 1) is None:
                continue
            declared = DType(layer.option("quantized_bias_type") or DType.INT64)
            dtype, scales = bias.dtype if bias else declared, x_scale * weight_scales
            codes = np.rint((old + shift) / scales)
            fits = np.abs(codes).max() < 2 ** (min(dtype.bits or 0, 40) - 1)
            require(fits, "the new bias would overflow the accumulator", addend)
            return op.clone(
                layer,
                [x, weights, op.constant(codes, dtype, Quantization.of(scales))],
                like=Value(DType.INT16, product.shape, None, node.output.quantization),
                fused_activation_function=op.take_activation(node),
            )
        return None
