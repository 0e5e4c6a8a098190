"""Graphs, and the model that holds them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, TypeAlias

from circlepass.errors import ModelError
from circlepass.ir.node import Node
from circlepass.ir.value import Buffer, Value

Format: TypeAlias = Literal["tflite", "circle"]


class Graph:
    """One subgraph. Every edit goes through it, so that producers and users stay right."""

    def __init__(
        self,
        inputs: Iterable[Value] = (),
        outputs: Iterable[Value] = (),
        nodes: Iterable[Node] = (),
        name: str | None = None,
    ) -> None:
        """`nodes` come in execution order."""
        self.name = name
        self.inputs: tuple[Value, ...] = ()
        self.outputs: tuple[Value, ...] = ()
        self.spare: list[Value] = []
        """Tensors that the file lists and no operator touches."""
        self.carried: dict[str, Any] = {}
        self.offsets: dict[Value, int] = {}
        """The memory plan: where in tflite-micro's arena these tensors lie. Any edit ends it."""
        self._nodes: dict[Node, None] = {}
        self._pure: bool | None = None
        self.set_interface(inputs, outputs)
        for position, node in enumerate(nodes):
            self.add(node, position)
        self.changed = False
        self._sorted = True

    def __len__(self) -> int:
        return len(self._nodes)

    def __str__(self) -> str:
        return "\n".join(map(repr, self.nodes))

    @property
    def nodes(self) -> list[Node]:
        """A snapshot of the nodes, in execution order."""
        if not self._sorted:
            self._nodes = dict.fromkeys(execution_order(self._nodes))
            for position, node in enumerate(self._nodes):
                node.position = position
            self._sorted = True
        return list(self._nodes)

    @property
    def values(self) -> list[Value]:
        """Every tensor, once."""
        found = [*self.inputs]
        for node in self.nodes:
            found += node.inputs
            found += node.intermediates
            found += node.outputs
        found += (*self.outputs, *self.spare)
        for value in list(found):
            if value.quantization is not None and value.quantization.details is not None:
                fields = value.quantization.details[1].values()
                found += [item for item in fields if isinstance(item, Value)]
        return [value for value in dict.fromkeys(found) if value]

    @property
    def is_pure(self) -> bool:
        if self._pure is None:
            self._pure = all(node.is_pure for node in self._nodes)
        return self._pure

    def set_interface(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> None:
        for value in (*self.inputs, *self.outputs):
            value.is_input = value.is_output = False
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        for value in filter(None, self.inputs):
            value.is_input = True
        for value in filter(None, self.outputs):
            value.is_output = True
        self.changed, self.offsets = True, {}

    def set_plan(self, offsets: dict[Value, int]) -> None:
        self.changed |= offsets != self.offsets
        self.offsets = offsets

    def add(self, node: Node, position: int) -> None:
        """Run `node` about where the node at `position` runs, or sooner if a user needs it."""
        node.graph, node.position = self, position
        self._nodes[node] = None
        for value in node.inputs:
            if value:
                value.users[node] = None
        for value in node.outputs:
            if value:
                value.producer = node
        self._touch()

    def remove(self, node: Node) -> None:
        """Take `node` out. The caller gives its outputs a new producer, or leaves them unused."""
        del self._nodes[node]
        node.graph = None
        for value in node.inputs:
            value.users.pop(node, None)
        for value in node.outputs:
            if value.producer is node:
                value.producer = None
        self._touch()

    def redirect(self, old: Value, new: Value) -> None:
        """Make every user of `old` read `new`."""
        for node in old.users:
            for _ in range(node.inputs.count(old)):
                node.inputs[node.inputs.index(old)] = new
        new.users.update(old.users)
        old.users = {}
        self._touch()

    def swap_output(self, node: Node, old: Value, new: Value) -> None:
        """Make `node` write `new` where it wrote `old`."""
        node.outputs = [new if value is old else value for value in node.outputs]
        old.producer, new.producer = None, node
        self._touch()

    def run_first(self, nodes: Iterable[Node]) -> None:
        """Move pure nodes, with what they need, to the front of the execution order."""
        for node in nodes:
            node.position = -1
        self._touch()

    def _touch(self) -> None:
        self.changed, self._sorted, self._pure = True, False, None
        self.offsets = {}


def execution_order(nodes: Collection[Node]) -> list[Node]:
    """Sort the nodes by position, with a producer pulled forward where a user needs it sooner."""
    order: list[Node] = []
    finished: dict[Node, bool] = {}
    stack = sorted(nodes, key=attrgetter("position"))[::-1]
    while stack:
        node = stack[-1]
        if node in finished:
            stack.pop()
            if not finished[node]:
                finished[node] = True
                order.append(node)
            continue
        finished[node] = False
        for value in reversed(node.inputs):
            producer = value.producer
            if producer is None or producer not in nodes:
                continue
            if producer not in finished:
                stack.append(producer)
            elif not finished[producer]:
                raise ModelError(f"the operators form a cycle through tensor {value.name!r}")
    return order


@dataclass
class Signature:
    key: str | None
    graph: Graph
    inputs: list[tuple[str | None, Value]]
    outputs: list[tuple[str | None, Value]]
    carried: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Metadata:
    """Indices inside `buffer` refer to the file that was read. The writer renumbers them."""

    name: str | None
    buffer: Buffer


@dataclass(eq=False, repr=False)
class Model:
    """A model in memory. Its constants are views into the file or bytes that it came from."""

    format: Format
    graphs: list[Graph]
    signatures: list[Signature] = field(default_factory=list)
    metadata: list[Metadata] = field(default_factory=list)
    frozen: str | None = None
    """Why no pass may change this model, if none may."""
    spare: list[Any] = field(default_factory=list)
    """Buffers and operator codes that the file lists and nothing uses."""
    carried: dict[str, Any] = field(default_factory=dict)
    """What the file says beyond the above. Only `formats` looks inside."""

    def __repr__(self) -> str:
        return f"<{self.format} model of {sum(map(len, self.graphs))} operators>"

    @property
    def main(self) -> Graph:
        return self.graphs[0]

    @property
    def entry_graphs(self) -> list[Graph]:
        """The graphs that a user can call."""
        return list(dict.fromkeys([*self.graphs[:1], *(each.graph for each in self.signatures)]))

    @property
    def memory_plan(self) -> dict[Value, int]:
        return {value: offset for graph in self.graphs for value, offset in graph.offsets.items()}

    def drop_plan(self) -> None:
        for graph in self.graphs:
            graph.set_plan({})

    def drop_spare(self) -> None:
        """Forget the tensors, buffers and operator codes that nothing refers to."""
        self.spare = []
        for graph in self.graphs:
            graph.spare = [value for value in graph.spare if value.pinned]
            graph.changed = True

    def nodes(self) -> Iterator[Node]:
        for graph in self.graphs:
            yield from graph.nodes
