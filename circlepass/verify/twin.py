"""A model without the noise that would hide a fault: the form in which both sides are compared."""

from __future__ import annotations

import math

import numpy as np

from circlepass.ir import Array, DType, Model, Node, Value
from circlepass.ir.copying import copy_model
from circlepass.ops import data_position, dequantized, names, stored_elements
from circlepass.runtime.reference import runnable

_RANDOM = names("MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM")
_LAYERS = names(
    """BATCH_MATMUL BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN CONV_2D
    DEPTHWISE_CONV_2D FULLY_CONNECTED LSTM RNN SVDF TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM
    UNIDIRECTIONAL_SEQUENCE_RNN"""
)
"""With quantized weights, these round their float input to 8 bits on the way in."""
_WIDENED_BYTES = 1 << 30

Widened = dict[object, Value | None]
"""The weights that are de-quantized already, which two models may share."""


def as_stored(model: Model, runtime: str) -> Model:
    """`model` as the runtime can load it, with the same random draws in every run."""
    model = runnable(model, keep_circle=runtime == "onert")
    if not any(map(_is_unseeded, model.nodes())):
        return model
    model = copy_model(model)
    for graph in model.graphs:
        for number, node in enumerate(filter(_is_unseeded, graph.nodes), 1):
            node.options, graph.changed = node.options | {"seed": 1, "seed2": number}, True
    return model


def float_twin(model: Model, known: Widened) -> Model:
    """With the weights of dynamic-range layers de-quantized, if there is room for them."""
    sizes = {each.buffer: each.size or 0 for node in model.nodes() for each in _codes_of(node)}
    if not sizes or 4 * sum(sizes.values()) > _WIDENED_BYTES:
        return model
    model = copy_model(model)
    for graph in model.graphs:
        for node in graph.nodes:
            floats = {}
            for each in _codes_of(node):
                scales = [v.buffer for v in _block_fields(each).values() if isinstance(v, Value)]
                key = each.buffer, each.shape, tuple(scales) or each.quantization
                if key not in known:
                    numbers = _numbers(each)
                    known[key] = None if numbers is None else Value.constant(numbers, each.name)
                floats[each] = (twin := known[key]) and twin.detached()
            if floats and all(floats.values()):
                graph.remove(node)
                node.inputs, node.version = [floats.get(v) or v for v in node.inputs], None
                graph.add(node, node.position)
    return model


def _is_unseeded(node: Node) -> bool:
    return node.op in _RANDOM and not (node.option("seed") or node.option("seed2"))


def _codes_of(node: Node) -> list[Value]:
    if node.op not in _LAYERS or node.input(data_position(node.op)).dtype is not DType.FLOAT32:
        return []
    return [v for v in node.inputs if v.buffer is not None and v.quantization and not v.is_const]


def _block_fields(weights: Value) -> dict[str, object]:
    details = weights.quantization and weights.quantization.details
    return details[1] if details and details[0] == "BlockwiseQuantization" else {}


def _numbers(weights: Value) -> Array | None:
    codes, fields = None if weights.sparsity else stored_elements(weights), _block_fields(weights)
    if codes is None:
        return None
    if codes.dtype == np.uint8:  # These kernels read old files' uint8 as signed.
        codes = codes.view(np.int8)
    if not fields:
        return dequantized(codes, weights.quantization)
    scales, size = fields.get("scales"), fields.get("block_size")
    factors = scales.array if isinstance(scales, Value) and not fields.get("zero_points") else None
    if (
        factors is None
        or not isinstance(size, int)
        or math.prod((factors.size, size)) != codes.size
    ):
        return None
    return (codes.reshape(-1, size) * factors.reshape(-1, 1).astype(np.float32)).reshape(
        codes.shape
    )
