"""Which operators on constants may be folded together, for what that adds to the file.

A step may give far more than the region that it is part of, as when a table is resampled. So growth
is counted for whole regions: the constants that they leave, less those that lose their last reader.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from functools import cached_property

from circlepass.ir import Buffer, DType, Node, Value
from circlepass.ir.constants import is_stored
from circlepass.ir.model import execution_order
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import EVALUABLE, MEASURES, MOVEMENT, data_inputs
from circlepass.rewrite.patch import Context

FOLDED = EVALUABLE - {"DENSIFY", "DEQUANTIZE"}
"""These are folded by default. The other two undo compact storage."""
FREE_BYTES = 512
"""An operator, its tensors and their names take up about this much of a file."""

_LEAST_ALLOWANCE = 128 << 10
"""This leaves room for the attention mask of 128 tokens."""
_SHARE_OF_WEIGHTS = 0.01
_SMALL_BYTES = 1024
"""A float16 or 8-bit constant up to this size is a parameter or two, not compact storage."""
_MAX_NODES = 1024
_MAX_WORK = 256
"""A region computes at most this many times the bytes that it reads or may add."""


def byte_size(value: Value) -> int:
    return (value.size or 0) * (value.dtype.bits or 0) // 8


def moved_inputs(node: Node) -> list[Value]:
    return [*data_inputs(node), *(node.inputs[2:] if node.op == "PADV2" else ())]


def stays_half(node: Node, halves: Collection[Value] = ()) -> bool:
    """Whether it only moves float16 constants, or `halves`, and so can give another."""
    return (
        node.op in MOVEMENT
        and all(v in halves or (v.producer and v.is_const) for v in moved_inputs(node))
        and len(node.outputs) == 1
        and not node.output.is_visible
    )


def undoes_compact_storage(nodes: Sequence[Node]) -> bool:
    halves: set[Value] = set()
    widest = 0
    for node in nodes:
        if stays_half(node, halves):
            halves.add(node.output)
        else:
            widest = max(widest, min(32, node.output.dtype.bits or 0))
    stored = (v.storage or v for node in nodes for v in node.inputs if is_stored(v))
    large = (v.dtype for v in stored if byte_size(v) > _SMALL_BYTES and v.dtype is not DType.BOOL)
    return any((dtype.bits or 0) < widest for dtype in large)


class Regions:
    """The operators of some kinds that depend on constants alone."""

    def __init__(self, ledger: Ledger, kinds: Collection[str], start: Iterable[Node]) -> None:
        self._ledger, self._kinds = ledger, kinds
        self._members: set[Node] = set()
        self._dropped: set[Node] = set()
        self.extend(start)

    def __contains__(self, node: Node) -> bool:
        return node in self._members

    def extend(self, nodes: Iterable[Node]) -> None:
        """Take in those of `nodes` that belong, and what then follows from them."""
        pending = list(nodes)
        for node in pending:
            if node not in self._members and node not in self._dropped and self._belongs(node):
                self._members.add(node)
                pending += _users(node)

    def _belongs(self, node: Node) -> bool:
        if node.op not in self._kinds or not node.outputs or not all(v.size for v in node.outputs):
            return False
        if node.op in MEASURES and node.inputs[0].size is not None:
            return True
        return all(is_stored(v) or v.producer in self._members for v in node.inputs if v)

    def drop(self, nodes: Iterable[Node]) -> None:
        """Leave out `nodes`, and what depends on them."""
        pending = list(nodes)
        self._dropped.update(pending)
        for node in pending:
            if node in self._members:
                self._members.remove(node)
                pending += _users(node)

    def around(self, root: Node) -> list[Node]:
        """The region of `root`, in order. If it adds too much, it ends at the steps that do."""
        nodes, limit = self._connected(root), self._ledger.limit
        if nodes and self._ledger.growth(nodes) > limit:
            self.drop(node for node in nodes if _expansion(node) > limit)
            return self._connected(root)
        return nodes

    def _connected(self, root: Node) -> list[Node]:
        """Operators are joined by the large values that they share, and to all that they need."""
        found: dict[Node, None] = {}
        seen: set[Hashable] = set()
        pending = [root]
        for node in pending:
            if node in found or node not in self._members:
                continue
            found[node] = None
            pending += [v.producer for v in node.inputs if v.producer]
            for value in (*node.inputs, *node.outputs):
                if byte_size(value) > FREE_BYTES and _storage(value) not in seen:
                    seen.add(_storage(value))
                    pending += self._ledger.readers(value) or ()
        return execution_order(found)


class Ledger:
    """Counts what folds add to one graph. In all that may be 1% of its weights, or else a little.

    That is granted only if it covers every region. Otherwise each run would spend it anew.
    """

    def __init__(self, context: Context) -> None:
        self._model, self._graph, self.spent = context.model, context.graph, 0.0

    def growth(self, nodes: Sequence[Node]) -> float:
        *_, last = self._growths(nodes)
        return last

    def longest_within(self, nodes: Sequence[Node], budget: float) -> Sequence[Node]:
        """The most of the first `nodes` that together add no more than `budget`."""
        counts = (n for n, growth in enumerate(self._growths(nodes), 1) if growth <= budget)
        return nodes[: max(counts, default=0)]

    def _growths(self, nodes: Sequence[Node]) -> Iterator[float]:
        """Yield the growth after each node. It is infinite once time or memory runs out."""
        stored = {_storage(v): v for node in nodes for v in node.inputs if is_stored(v)}
        sizes = {key: byte_size(value.storage or value) for key, value in stored.items()}
        work = _MAX_WORK * (sum(sizes.values()) + _LEAST_ALLOWANCE)
        large = (key for key in stored if sizes[key] > FREE_BYTES)
        unread = Counter({key: len(self.readers(stored[key]) or ()) for key in large})
        halves: set[Value] = set()
        held = freed = 0
        for count, node in enumerate(nodes, 1):
            if stays_half(node, halves):
                halves.update(node.outputs)
            for value in node.outputs:
                sizes[value] = byte_size(value) // (2 if value in halves else 1)
                unread[value] = len(self.readers(value) or ())
                held, work = held + sizes[value], work - sizes[value]
            if work < 0 or held > MAX_FOLDED_BYTES or count > _MAX_NODES:
                yield math.inf
                return
            for key in {*map(_storage, node.inputs)}:
                unread[key] -= 1
                if unread[key] == 0 and key in stored:
                    freed += sizes[key]
                elif unread[key] == 0:
                    held -= sizes[key]
            yield held - freed - FREE_BYTES * count

    def readers(self, value: Value) -> dict[Node, None] | None:
        """Return the readers of its bytes in any graph and shape, or None if those must stay."""
        stored, found = value.storage or value, dict[Node, None]()
        for holder in dict.fromkeys([stored, *self._holders.get(stored.buffer, ())]):
            if holder.is_visible or len(found) + len(holder.users) > _MAX_NODES:
                return None
            for user in holder.users:
                is_widening = user.op == "DEQUANTIZE" and user.output.is_const
                found |= user.output.users if is_widening else {user: None}
                if is_widening and user.output.is_visible:
                    return None
        return found

    def share(self, buffer: Buffer | None, holder: Value) -> None:
        """Note a value that is about to become another view of `buffer`."""
        self._holders[buffer].append(holder)

    def covers(self, growth: float) -> bool:
        return self.spent + growth <= self.limit and self._demand <= self.limit

    @cached_property
    def _holders(self) -> dict[Buffer | None, list[Value]]:
        holders: dict[Buffer | None, list[Value]] = defaultdict(list)
        for graph in self._model.graphs:
            for value in graph.values:
                if value.buffer is not None:
                    holders[value.buffer].append(value)
        return holders

    @cached_property
    def limit(self) -> int:
        buffers = {value.buffer for value in self._graph.values}
        weights = sum(len(buffer) for buffer in buffers if buffer is not None)
        return max(_LEAST_ALLOWANCE, int(_SHARE_OF_WEIGHTS * weights))

    @cached_property
    def _demand(self) -> float:
        """What all regions would add, without those that exceed the limit by themselves."""
        regions = Regions(self, FOLDED | MEASURES, self._graph.nodes)
        counted: set[Node] = set()
        demand = 0.0
        for node in reversed(self._graph.nodes):
            if node in regions and node not in counted and (nodes := regions.around(node)):
                counted.update(nodes)
                growth = self.growth(nodes)
                is_granted = 0 < growth <= self.limit and not undoes_compact_storage(nodes)
                demand += growth if is_granted else 0
        return demand


def _storage(value: Value) -> Hashable:
    return (value.storage or value).buffer or value


def _users(node: Node) -> list[Node]:
    return [user for value in node.outputs for user in value.users]


def _expansion(node: Node) -> int:
    return sum(map(byte_size, node.outputs)) - sum(map(byte_size, set(node.inputs)))
