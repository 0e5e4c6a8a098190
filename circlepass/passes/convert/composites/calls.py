"""Makes composites, and copies operators into and out of their decompositions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from circlepass.ir import Graph, Node, Value
from circlepass.ir.copying import Copier
from circlepass.ops import Builder, completed, infer
from circlepass.rewrite.patch import Context

COMPOSITE = "STABLEHLO_COMPOSITE"


def composite(
    op: Builder, name: str, body: Callable[..., Value], operands: Sequence[Value], **attributes: Any
) -> Value:
    """A composite whose decomposition is `body(op, *operands)`."""
    inner, inputs = Builder(), [Value(each.dtype, each.shape) for each in operands]
    result = body(inner, *inputs)
    graph = Graph(inputs, [result], inner.nodes, f"{name}.impl")
    for number, value in enumerate(graph.values):
        value.name = f"{name}/{number}"
    # XNNPACK reads a float attribute as 4 bytes, the size that it gets only if it fits in them.
    narrow = {k: float(np.float32(v)) if isinstance(v, float) else v for k, v in attributes.items()}
    options = {
        "name": name,
        "decomposition_subgraph": graph,
        "composite_attributes": bytes(flexbuffers.Dumps(narrow)),
        "version": 1,
    }
    return op.node(COMPOSITE, operands, options, [result]).output


def replay(
    op: Builder, nodes: Iterable[Node], given: dict[Value, Value]
) -> Callable[[Value], Value]:
    """Copy `nodes`, with the values in `given` for their inputs. Return what finds any copy."""
    copier = Copier()
    copier.values.update(given)
    existing = set(copier.values.values())
    fits = all(old.shape == new.shape for old, new in given.items())
    for node in nodes:
        clone = copier.node(replace(node, options={}))
        clone.options = node.options  # A graph that it calls stays shared.
        inferred = infer(clone)
        for position, result in enumerate(clone.outputs):
            shape = None if inferred is None else inferred[position].shape
            result.resize(completed(shape, result.shape) if fits else shape)
            result.producer = clone
        op.nodes.append(clone)
    for value in copier.values.values():
        if value not in existing:
            value.name, value.pinned, value.declared = None, False, None
    return copier.value


def is_decomposition(context: Context) -> bool:
    """Whether the graph at hand is already the inside of a composite."""
    return context.graph not in context.model.entry_graphs and any(
        node.op == COMPOSITE and context.graph in node.subgraphs for node in context.model.nodes()
    )
