"""The part of the graph that a patch stands in for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from circlepass.analysis.failure import MatchFailure
from circlepass.cost.cost import Cost
from circlepass.ir import Node, Value
from circlepass.ir.constants import is_stored
from circlepass.ir.wiring import Wiring
from circlepass.ops import VIEWS
from circlepass.rewrite.patch import Context, Patch

_MAX_NODES = 4096
_NODE_BYTES = 100
"""About what an operator and its result take in a file."""


class Region:
    def __init__(self, patch: Patch) -> None:
        self.patch = patch
        self.new_nodes = _needed(patch)
        """The patch's nodes, without any that it built and did not use."""
        made = {value for node in self.new_nodes for value in node.outputs}
        read = [value for node in self.new_nodes for value in node.inputs]
        read += patch.replacements.values()
        self.read = [value for value in dict.fromkeys(read) if value and value not in made]
        """The values that the new nodes take from the graph, and the new constants."""
        self.nodes = self._walk()
        self.surviving = self.upstream(self.escaping())
        """The nodes that stay because something else needs them."""

    @cached_property
    def wiring(self) -> Wiring:
        """The graph after the patch."""
        removed = self.nodes.keys() - self.surviving
        return Wiring(self.patch.replacements, removed, self.new_nodes)

    def _walk(self) -> dict[Node, None]:
        boundary = self.patch.boundary.union(self.read)
        for value in self.read:
            while (view := value.made_by(*VIEWS)) and view.inputs[0] not in boundary:
                value = view.inputs[0]
                boundary.add(value)
        nodes: dict[Node, None] = {}
        pending = list(self.patch.replacements)
        while pending:
            value = pending.pop()
            node = value.producer
            if node is None or len(nodes) > _MAX_NODES:
                raise MatchFailure(
                    "the replacement ignores this value, which the result depends on", value
                )
            if node not in nodes:
                nodes[node] = None
                pending += [
                    each
                    for each in node.inputs
                    if each and each not in boundary and not is_stored(each)
                ]
        return nodes

    def escaping(self) -> list[Value]:
        """The inner values that are not replaced, and are read from outside the region."""
        return [
            value
            for node in self.nodes
            for value in node.outputs
            if value not in self.patch.replacements
            and (
                value.is_visible
                or value in self.read
                or any(user not in self.nodes for user in value.users)
            )
        ]

    def upstream(self, values: Iterable[Value]) -> set[Node]:
        """The nodes of the region that `values` need."""
        found: set[Node] = set()
        pending = list(values)
        while pending:
            node = pending.pop().producer
            if node is not None and node in self.nodes and node not in found:
                found.add(node)
                pending += [each for each in node.inputs if each not in self.patch.replacements]
        return found

    def costs(self, has_error: bool = False) -> tuple[Cost, Cost]:
        """The cost of the nodes that go, and of those that come."""
        target = self.patch.context.target
        gone = [node for node in self.nodes if node not in self.surviving]
        growth = self.added_bytes
        if self.patch.context.objective.saves_bytes:
            growth += _table_bytes(self.new_nodes) - _table_bytes(gone) + self._added_vectors()
        after = Cost(target, self.new_nodes, self.wiring, growth, has_error)
        return Cost(target, gone), after

    def times(self) -> tuple[float, float]:
        before, after = self.costs()
        return before.time, after.time

    @cached_property
    def added_bytes(self) -> int:
        """The bytes of the new constants, less those of the constants that lose their last user."""
        old = {each for node in self.nodes for each in node.inputs if is_stored(each)}
        old_buffers = {(each.storage or each).buffer for each in old}
        new_buffers = {each.buffer for each in self.read if not each.users}
        freed = {
            (each.storage or each).buffer
            for each in old
            if each not in self.read and all(user in self.wiring.removed for user in each.users)
        } | {(each.storage or each).buffer for each in self.patch.released}
        added = sum(len(each) for each in new_buffers - old_buffers if each is not None)
        return added - sum(len(each) for each in freed - new_buffers if each is not None)

    def _added_vectors(self) -> int:
        """The same for scales and zero points, of which the file stores equal ones once."""
        gone = set(self.wiring.removed)
        old = {each for node in gone for each in node.inputs if each.buffer}
        freed = _vectors(v for v in old - {*self.read} if v.users.keys() <= gone)
        new = _vectors(each for each in self.read if not each.users)
        stored = self.patch.context.remembered(_stored_vectors)
        after = stored - freed + new
        return sum(len(each) * (bool(after[each]) - bool(stored[each])) for each in freed + new)


def _vectors(values: Iterable[Value]) -> Counter[bytes]:
    schemes = (each.quantization for each in values if each.quantization)
    return Counter(v.tobytes() for each in schemes for v in (each.scale, each.zero_point))


def _stored_vectors(context: Context) -> Counter[bytes]:
    return _vectors(value for graph in context.model.graphs for value in graph.values)


def _table_bytes(nodes: Iterable[Node]) -> int:
    return sum(_NODE_BYTES + sum(_table_bytes(g.nodes) for g in node.subgraphs) for node in nodes)


def _needed(patch: Patch) -> list[Node]:
    wanted, needed = set(patch.replacements.values()), []
    for node in reversed(patch.nodes):
        if not wanted.isdisjoint(node.outputs):
            needed.append(node)
            wanted.update(node.inputs)
    return needed[::-1]
