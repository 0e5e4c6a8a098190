"""Layers that compute on floats with quantized weights, and round their input to 8 bits for it."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from circlepass.ir import Array, DType, Node, Value
from circlepass.ir.constants import dense_elements, dequantized
from circlepass.ops import LAYERS, RECURRENT, VIEWS, data

WEIGHTED = LAYERS | RECURRENT


def quantized_weights(node: Node) -> list[Value]:
    """Return the quantized weights of a dynamic-range layer, and none for any other operator."""
    if node.op not in WEIGHTED or data(node).dtype is not DType.FLOAT32:
        return []
    return [v for v in node.inputs if v.buffer is not None and v.quantization and not v.is_const]


def input_rounding(layer: Node) -> Hashable:
    """What decides how such a layer quantizes: its kernel, and the elements that share a scale."""
    source, weights = data(layer), quantized_weights(layer)[0]
    kernel = layer.op, weights.dtype, bool(layer.option("asymmetric_quantize_inputs"))
    if "CONV" not in layer.op:
        return kernel, source.dims[::-1][bool(layer.option("adj_x")) :][:1]
    # A whole image has one scale. Its range always holds 0, so padding leaves that as it is.
    above = source
    while node := above.made_by("PAD", *VIEWS):
        above = node.inputs[0]
        source = above if node.op == "PAD" else source
    has_one_scale = weights.quantization is not None and weights.quantization.per_tensor
    return kernel, has_one_scale, tuple(size for size in source.dims[1:] if size != 1)


def weight_numbers(weights: Value) -> Array | None:
    integers = dense_elements(weights)
    if integers is not None and integers.dtype == np.uint8:
        integers = integers.view(np.int8)  # These kernels read old files' uint8 as signed.
    return dequantized(integers, weights.quantization)
