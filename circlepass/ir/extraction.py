"""Cuts a model that can run out of another."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

from circlepass.errors import UsageError
from circlepass.ir.copying import Copier, model_of
from circlepass.ir.dtypes import DType
from circlepass.ir.model import Graph, Model
from circlepass.ir.node import Node
from circlepass.ir.value import Value


def find_tensor(graphs: Sequence[Graph], name: str) -> tuple[Graph, Value]:
    """Find the tensor in the first graph that has the name."""
    for graph in graphs:
        found = [value for value in graph.values if value.name == name]
        if len(found) > 1:
            raise UsageError(f"{len(found)} tensors are named {name!r}")
        if found:
            return graph, found[0]
    names = [value.name for graph in graphs for value in graph.values if value.name]
    similar = difflib.get_close_matches(name, names[:5000], n=1)
    hint = f": did you mean {similar[0]!r}?" if similar else ""
    raise UsageError(f"the model has no tensor {name!r}{hint}")


def extract(model: Model, starts: Sequence[str], ends: Sequence[str]) -> Model:
    """`starts` become inputs, before any of the model's own that `ends` also need."""
    graph = find_tensor(model.graphs, [*ends, *starts][0])[0]
    inputs = list(dict.fromkeys(find_tensor([graph], name)[1] for name in starts))
    outputs = [find_tensor([graph], name)[1] for name in ends] or list(graph.outputs)
    nodes, reached = _needed(outputs, inputs)
    for value in inputs:
        if value not in reached:
            raise UsageError(f"the outputs do not depend on {value.name!r}")
        if value.producer in nodes:
            raise UsageError(f"{value.name!r} comes from an operator whose other result is needed")
    if opaque := sorted(value.name or "" for value in reached if value.opaque):
        raise UsageError(
            f"{opaque[0]!r} is compressed or lies in another file, and cannot go along"
        )
    if any(value.dtype is DType.RESOURCE for value in reached):
        nodes |= _side_effects(graph, reached)
    inputs += [value for value in graph.inputs if value in reached and value not in inputs]
    part = Copier().part(inputs, outputs, [node for node in graph.nodes if node in nodes])
    part.name = graph.name
    for value in part.inputs:
        value.buffer, value.carried = None, {}
    return model_of(part, model.format)


def _needed(outputs: list[Value], inputs: list[Value]) -> tuple[set[Node], set[Value]]:
    nodes: set[Node] = set()
    reached, pending = set(outputs), list(outputs)
    for value in pending:
        if value.producer is not None and value not in inputs:
            nodes.add(value.producer)
            pending += [each for each in value.producer.inputs if each not in reached]
            reached.update(value.producer.inputs)
    return nodes, reached


def _side_effects(graph: Graph, available: set[Value]) -> set[Node]:
    """Return the nodes that set up and update variables, if the cut holds their inputs."""
    return {node for node in graph.nodes if not node.outputs and available.issuperset(node.inputs)}
