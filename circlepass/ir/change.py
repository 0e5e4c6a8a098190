"""Two ways to compute the same values from one graph, to be cut out and laid side by side."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from circlepass.ir.constants import is_stored
from circlepass.ir.copying import Copier
from circlepass.ir.model import Graph, execution_order
from circlepass.ir.node import Node
from circlepass.ir.value import Value


@dataclass(frozen=True)
class Change:
    """The new nodes read the same graph as the old ones, and may read the old ones' results."""

    old_nodes: Collection[Node]
    old_outputs: Sequence[Value]
    new_nodes: Collection[Node]
    new_outputs: Sequence[Value]
    requantizes: bool = False
    """Its integers may differ, as long as they stay as close to the float reference."""

    def sides(self, context: Collection[Node] = ()) -> tuple[Graph, Graph]:
        """Return the graphs before and after, with the same inputs and the `context` they need."""
        inputs = self.inputs(context)
        before, after = (
            self._copied(inputs, outputs, nodes) for nodes, outputs in self.parts(context)
        )
        return before, after

    def _copied(
        self, inputs: Sequence[Value], outputs: Sequence[Value], nodes: Collection[Node]
    ) -> Graph:
        copier = Copier()
        graph = copier.part(inputs, outputs, execution_order(nodes))
        for value in filter(None, copier.values.values()):
            value.shape, value.declared = value.declared_shape, None
        return graph

    def inputs(self, context: Collection[Node] = ()) -> list[Value]:
        return list({value: None for part in self.parts(context) for value in free_values(*part)})

    def parts(
        self, context: Collection[Node] = ()
    ) -> list[tuple[dict[Node, None], Sequence[Value]]]:
        """The nodes and the outputs of each side."""
        shared = {*self.old_nodes, *context}
        sides = (self.old_nodes, self.old_outputs), (self.new_nodes, self.new_outputs)
        return [(_with_sources(nodes, outputs, shared), outputs) for nodes, outputs in sides]


def free_values(nodes: Collection[Node], outputs: Sequence[Value]) -> dict[Value, None]:
    """What `nodes` and `outputs` need from outside, other than constants."""
    read = [*(each for node in nodes for each in node.inputs), *outputs]
    return {
        v: None
        for v in read
        if v and v.producer not in nodes and not is_stored(v) and not v.is_variable
    }


def _with_sources(
    nodes: Iterable[Node], outputs: Sequence[Value], shared: set[Node]
) -> dict[Node, None]:
    found = dict.fromkeys(nodes)
    pending = [*outputs, *(each for node in found for each in node.inputs)]
    for value in pending:
        node = value.producer
        if node is not None and node not in found and (node in shared or value.is_const):
            found[node] = None
            pending += node.inputs
    return found
