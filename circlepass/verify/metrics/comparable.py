"""Prepares a model for comparison, by removing the noise that would hide a fault."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse

from circlepass.analysis.dynamic_range import quantized_weights, weight_numbers
from circlepass.ir import Model, Node, Value
from circlepass.ir.constants import block_fields
from circlepass.ir.copying import copy_model
from circlepass.ops import RANDOM
from circlepass.runtime.float_layers import WithFloatLayers, is_streamed
from circlepass.runtime.parts import has_resources
from circlepass.runtime.reference import runnable

_STREAMED_BYTES, _WIDENED_BYTES = 16 << 20, 1 << 30

Widened = dict[object, Value | None]
"""The weights that are de-quantized already, which two models may share."""


def as_stored(model: Model, runtime: str) -> Model:
    """Return `model` as the runtime can load it, with the same random draws in every run."""
    model = runnable(model, keep_circle=runtime == "onert")
    if not any(map(_is_unseeded, model.nodes())):
        return model
    model = copy_model(model)
    for graph in model.graphs:
        for number, node in enumerate(filter(_is_unseeded, graph.nodes), 1):
            node.options, graph.changed = node.options | {"seed": 1, "seed2": number}, True
    return model


def on_floats(models: Sequence[Model], runtime: str) -> list[Model]:
    """Make dynamic-range layers compute on floats. Large ones read their weights in pieces."""
    known: Widened = {}
    is_large = any(_widened_bytes(each.nodes()) > _STREAMED_BYTES for each in models)
    if not is_large or runtime in ("micro", "onert") or any(map(has_resources, models)):
        return [with_float_weights(each, known) for each in models]
    return [WithFloatLayers(**vars(with_float_weights(m, known, is_streamed))) for m in models]


def with_float_weights(
    model: Model, known: Widened, stays: Callable[[Node], bool] = lambda _: False
) -> Model:
    """De-quantize the weights of dynamic-range layers, if there is room for them."""
    if not 0 < _widened_bytes(filterfalse(stays, model.nodes())) <= _WIDENED_BYTES:
        return model
    model = copy_model(model)
    for graph in model.graphs:
        for node in filterfalse(stays, graph.nodes):
            floats = {}
            for each in quantized_weights(node):
                fields = block_fields(each.quantization)
                scales = [v.buffer for v in fields.values() if isinstance(v, Value)]
                key = each.buffer, each.shape, tuple(scales) or each.quantization
                if key not in known:
                    numbers = weight_numbers(each)
                    known[key] = None if numbers is None else Value.constant(numbers, each.name)
                widened = known[key]
                floats[each] = widened and widened.detached()
            if floats and all(floats.values()):
                graph.remove(node)
                node.inputs, node.version = [floats.get(v) or v for v in node.inputs], None
                graph.add(node, node.position)
    return model


def _widened_bytes(nodes: Iterable[Node]) -> int:
    return 4 * sum(
        {v.buffer: v.size or 0 for node in nodes for v in quantized_weights(node)}.values()
    )


def _is_unseeded(node: Node) -> bool:
    return node.op in RANDOM and not (node.option("seed") or node.option("seed2"))
