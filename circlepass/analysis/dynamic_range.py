"""Layers that compute on floats with quantized weights, and round their input to 8 bits for it."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Array, DType, Node, Value
from circlepass.ir.constants import dequantized, stored_elements
from circlepass.ops import LAYERS, RECURRENT, data

WEIGHTED = LAYERS | RECURRENT


def weight_codes(node: Node) -> list[Value]:
    """The quantized weights of such a layer. Empty for any other operator."""
    if node.op not in WEIGHTED or data(node).dtype is not DType.FLOAT32:
        return []
    return [v for v in node.inputs if v.buffer is not None and v.quantization and not v.is_const]


def weight_numbers(weights: Value) -> Array | None:
    codes = None if weights.sparsity else stored_elements(weights)
    if codes is not None and codes.dtype == np.uint8:
        codes = codes.view(np.int8)  # These kernels read old files' uint8 as signed.
    return dequantized(codes, weights.quantization)
