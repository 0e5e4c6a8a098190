"""A model without the noise that would hide a fault: the form in which both sides are compared."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Array, DType, Model, Node, Value
from circlepass.ir.constants import block_fields, dequantized, stored_elements
from circlepass.ir.copying import copy_model
from circlepass.ops import LAYERS, RANDOM, RECURRENT, data
from circlepass.runtime.reference import runnable

_LAYERS = LAYERS | RECURRENT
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
                fields = block_fields(each.quantization)
                scales = [v.buffer for v in fields.values() if isinstance(v, Value)]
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
    return node.op in RANDOM and not (node.option("seed") or node.option("seed2"))


def _codes_of(node: Node) -> list[Value]:
    if node.op not in _LAYERS or data(node).dtype is not DType.FLOAT32:
        return []
    return [v for v in node.inputs if v.buffer is not None and v.quantization and not v.is_const]


def _numbers(weights: Value) -> Array | None:
    codes = None if weights.sparsity else stored_elements(weights)
    if codes is not None and codes.dtype == np.uint8:
        codes = codes.view(np.int8)  # These kernels read old files' uint8 as signed.
    return dequantized(codes, weights.quantization)
