"""Who reads what in a graph: as it is, or as it will be after a change."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from circlepass.ir.node import Node
from circlepass.ir.value import Value

MANY_READERS = 16


class Wiring:
    def __init__(
        self,
        replaced: Mapping[Value, Value] | None = None,
        removed: Collection[Node] = (),
        added: Iterable[Node] = (),
    ) -> None:
        self._replaced, self.removed = replaced or {}, removed
        self._new_readers: dict[Value, dict[Node, None]] = {}
        self._olds: dict[Value, list[Value]] = {}
        for node in added:
            for value in node.inputs:
                self._new_readers.setdefault(value, {})[node] = None
        for old, new in self._replaced.items():
            self._olds.setdefault(new, []).append(old)

    def result(self, node: Node) -> Value:
        return self._replaced.get(node.output, node.output)

    def inputs(self, node: Node) -> list[Value]:
        return [self._replaced.get(value, value) for value in node.inputs]

    def wired(self, node: Node) -> Node:
        """`node`, or a stand-in that has its new inputs."""
        is_same = self._replaced.keys().isdisjoint(node.inputs)
        return node if is_same else replace(node, inputs=self.inputs(node))

    def readers(self, value: Value) -> list[Node]:
        """Return the readers of `value`, or none if there are too many to list."""
        aliases = self._aliases(value)
        if sum(len(each.users) for each in aliases) > MANY_READERS + len(self.removed):
            return []
        staying = [node for each in aliases for node in each.users if node not in self.removed]
        return [*staying, *self._new_readers.get(value, ())]

    def is_output(self, value: Value) -> bool:
        return any(each.is_output for each in self._aliases(value))

    def _aliases(self, value: Value) -> list[Value]:
        return [value, *self._olds.get(value, ())]
