"""When each tensor of a graph is alive, and how much memory they need at once."""

from __future__ import annotations

from itertools import accumulate
from typing import NamedTuple

from circlepass.ir import Graph, Node, Value
from circlepass.ir.constants import is_unpacked


class Span(NamedTuple):
    """A run of steps. Both ends are included."""

    first: int
    last: int


class Liveness:
    """Steps are counted as tflite-micro counts them. The inputs arrive at step 0. Each operator
    takes a step, and so does each entry into a subgraph, whose operators follow in line."""

    def __init__(self, graph: Graph) -> None:
        self.steps = 0
        self.values: dict[Value, Span] = {}
        """From a tensor's producer to its last reader. One that has no producer starts at -1,
        unless it is an input."""
        self.nodes: dict[Node, Span] = {}
        self._walk(graph)

    def _walk(self, graph: Graph) -> None:
        self._touch(graph.inputs, self.steps)
        for node in graph.nodes:
            self.steps += 1
            first = self.nodes[node].first if node in self.nodes else self.steps
            self._touch(node.outputs, self.steps)
            runs_first = node.options.get("cond_subgraph"), node.options.get("then_subgraph")
            for inner in sorted(node.subgraphs, key=lambda each: each not in runs_first):
                self.steps += 1
                self._walk(inner)
            self._touch((*node.inputs, *node.outputs), -1)
            self.nodes[node] = Span(first, self.steps)
        self._touch(graph.outputs, self.steps)

    def _touch(self, values: tuple[Value, ...] | list[Value], first: int) -> None:
        for value in filter(None, values):
            known = self.values.get(value)
            self.values[value] = Span(known.first if known else first, self.steps)


def peak_bytes(graph: Graph) -> int | None:
    """The most that the computed tensors and variables hold at once. None if a size is unknown."""
    liveness = Liveness(graph)
    changes = [0] * (liveness.steps + 2)
    for value, (first, last) in liveness.values.items():
        if is_unpacked(value):
            continue
        if value.size is None:
            return None
        size = value.size * (value.dtype.bits or 8) // 8
        changes[max(first, 0)] += size
        changes[(liveness.steps if value.is_variable else last) + 1] -= size
    return max(accumulate(changes))
