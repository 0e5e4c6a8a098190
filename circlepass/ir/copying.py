"""Copies of nodes, graphs and models. Buffers are immutable, so copies share them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from circlepass.ir.model import Format, Graph, Model
from circlepass.ir.node import SUBGRAPH_OPTIONS, Node
from circlepass.ir.value import ABSENT, Value


class Copier:
    """Copies each value and graph once, so that what was shared stays shared."""

    def __init__(self) -> None:
        self.values: dict[Value, Value] = {ABSENT: ABSENT}
        self.graphs: dict[Graph, Graph] = {}

    def value(self, value: Value) -> Value:
        if value not in self.values:
            clone = self.values[value] = value.detached()
            clone.declared = value.declared
            if value.quantization is not None and value.quantization.details is not None:
                scheme, fields = value.quantization.details
                fields = {
                    k: self.value(v) if isinstance(v, Value) else v for k, v in fields.items()
                }
                clone.quantization = replace(value.quantization, details=(scheme, fields))
        return self.values[value]

    def node(self, node: Node) -> Node:
        return replace(
            node,
            inputs=[self.value(value) for value in node.inputs],
            outputs=[self.value(value) for value in node.outputs],
            intermediates=tuple(map(self.value, node.intermediates)),
            options=self._options(node) if node.subgraphs else node.options,
            graph=None,
        )

    def graph(self, graph: Graph) -> Graph:
        if graph not in self.graphs:
            clone = self.graphs[graph] = self.part(graph.inputs, graph.outputs, graph.nodes)
            clone.name, clone.carried, clone.changed = graph.name, graph.carried, graph.changed
            clone.spare = [self.value(value) for value in graph.spare]
            clone.offsets = {self.value(value): at for value, at in graph.offsets.items()}
        return self.graphs[graph]

    def part(
        self, inputs: Iterable[Value], outputs: Iterable[Value], nodes: Iterable[Node]
    ) -> Graph:
        """A graph of copies of `nodes`, which come in execution order."""
        return Graph(map(self.value, inputs), map(self.value, outputs), map(self.node, nodes))

    def _options(self, node: Node) -> dict[str, Any]:
        options = dict(node.options)
        for name in sorted(SUBGRAPH_OPTIONS.intersection(options)):
            item = options[name]
            many = isinstance(item, tuple)
            options[name] = tuple(map(self.graph, item)) if many else self.graph(item)
        return options


def copy_model(model: Model) -> Model:
    copier = Copier()
    graphs = [copier.graph(graph) for graph in model.graphs]
    signatures = [
        replace(
            signature,
            graph=copier.graph(signature.graph),
            inputs=[(name, copier.value(value)) for name, value in signature.inputs],
            outputs=[(name, copier.value(value)) for name, value in signature.outputs],
        )
        for signature in model.signatures
    ]
    return replace(
        model,
        graphs=graphs,
        signatures=signatures,
        metadata=list(model.metadata),
        spare=list(model.spare),
    )


def as_tflite(model: Model) -> Model:
    """`model` for a runtime that reads no Circle files. The graphs are shared, not copied."""
    is_circle = model.format == "circle"
    return replace(model, format="tflite", spare=[], metadata=[]) if is_circle else model


def reachable_graphs(roots: Iterable[Graph]) -> list[Graph]:
    """`roots`, then every graph that they call, at any depth."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for graph in found:
        for node in graph.nodes:
            for callee in node.subgraphs:
                if callee not in seen:
                    seen.add(callee)
                    found.append(callee)
    return found


def model_of(graph: Graph, format: Format = "tflite") -> Model:
    """A model that runs `graph`."""
    return Model(format, reachable_graphs([graph]))
