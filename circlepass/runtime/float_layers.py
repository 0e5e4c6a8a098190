"""Dynamic-range layers computed on floats, without all their weights de-quantized at once."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from circlepass.analysis.dynamic_range import quantized_weights, weight_numbers
from circlepass.ir import Activation, Array, Buffer, Model, Node, Value
from circlepass.ir.constants import block_fields, stored_elements
from circlepass.ops import CLAMPS

_CHUNK_ELEMENTS = 1 << 17
"""This many de-quantized weights stay in the processor's cache."""


class WithFloatLayers(Model):
    """A model to be run with `float_layer` for each operator that `is_streamed`."""


def is_streamed(node: Node) -> bool:
    """Whether it is a dynamic-range FULLY_CONNECTED whose weights can be read row by row."""
    weights, bias = node.input(1), node.input(2)
    if node.op != "FULLY_CONNECTED" or quantized_weights(node) != [weights] or weights.rank != 2:
        return False
    is_plain = not node.option("weights_format") and node.activation in (0, *CLAMPS)
    is_plain &= not (weights.quantization and weights.quantization.zero_point.any())
    return is_plain and (not bias or bias.dtype.is_float) and _rows(weights, 0, 1) is not None


def float_layer(node: Node, x: Array, bias: Array | None = None) -> Array:
    weights = node.inputs[1]
    units, depth = weights.shape or (0, 0)
    rows = x.reshape(-1, depth)
    step = max(_CHUNK_ELEMENTS // depth, min(4 * len(rows), 1024), 1)
    sums = np.empty((len(rows), units), x.dtype)
    for start in range(0, units, step):
        found = _rows(weights, start, min(start + step, units))
        assert found is not None
        sums[:, start : start + step] = (rows @ found[0].T) * found[1]
    if bias is not None:
        sums += bias.reshape(-1)
    if node.activation:
        sums = sums.clip(*CLAMPS[Activation(node.activation)])
    return sums.reshape(*x.shape[:-1], units) if node.option("keep_num_dims") else sums


def _rows(weights: Value, start: int, stop: int) -> tuple[Array, Array | float] | None:
    """Return the rows' numbers, and a factor for each row that is cheaper to apply to the sums."""
    scheme, buffer, (units, depth) = weights.quantization, weights.buffer, weights.shape or (0, 0)
    row_bytes, rest = divmod(depth * (weights.dtype.bits or 0), 8)
    if scheme is None or buffer is None or weights.sparsity or rest or not row_bytes * units:
        return None
    raw = buffer.read(start * row_bytes, (stop - start) * row_bytes)
    part = replace(weights, shape=(stop - start, depth), buffer=Buffer(raw))
    if scheme.details:
        fields = block_fields(scheme)
        scales = fields.get("scales")
        factors = scales.array if isinstance(scales, Value) else None
        if factors is None or factors.size % units:
            return None
        kept = Value.constant(factors.reshape(units, -1)[start:stop])
        part.quantization = replace(scheme, details=(scheme.details[0], fields | {"scales": kept}))
        numbers = weight_numbers(part)
        return None if numbers is None else (numbers, 1.0)
    integers, is_by_row = stored_elements(part), (scheme.scale.size, scheme.axis) == (units, 0)
    if integers is None or integers.dtype != np.int8 or not (is_by_row or scheme.per_tensor):
        return None
    return integers.astype(np.float32), scheme.scale[start:stop] if is_by_row else scheme.scale
