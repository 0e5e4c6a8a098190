"""How much folding may add to a file."""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property

from circlepass.ir import Buffer, Node, Value
from circlepass.ir.constants import is_stored, reads_only_constants
from circlepass.ops import EVALUABLE
from circlepass.rewrite.patch import Context

FOLDED = EVALUABLE - {"DENSIFY", "DEQUANTIZE"}
"""By default. The other two undo compact storage."""
FREE_BYTES = 512
"""About what an operator, its tensors and their names take up in a file."""

_LEAST_ALLOWANCE = 128 << 10
"""Room for the attention mask of 128 tokens."""
_SHARE_OF_WEIGHTS = 0.01
_MAX_SHARERS = 256


def byte_size(value: Value) -> int:
    return (value.size or 0) * (value.dtype.bits or 0) // 8


class Allowance:
    """What the folds of one graph may add in all: 1% of its weights, or else a little.

    It is granted only if it covers them all. Otherwise each run would spend it anew.
    """

    def __init__(self, context: Context) -> None:
        self._model, self._graph, self._spent = context.model, context.graph, 0

    def freed_by(self, node: Node) -> int:
        """The node's share of the constants that go once all their users are folded."""
        stored = {value.storage or value for value in node.inputs}
        return sum(self._share(value) for value in stored if byte_size(value) > FREE_BYTES)

    def grant(self, growth: int) -> bool:
        if self._spent + growth > self._limit or self._demand > self._limit:
            return False
        self._spent += growth
        return True

    def _share(self, stored: Value) -> int:
        readers: list[Node] = []
        for holder in {stored, *self._holders.get(stored.buffer, ())}:
            if holder.is_visible or len(holder.users) > _MAX_SHARERS:
                return 0
            for user in holder.users:
                is_widening = user.op == "DEQUANTIZE" and not user.output.is_visible
                readers += user.output.users if is_widening else [user]
        all_fold = len(readers) <= _MAX_SHARERS and all(
            node.op in EVALUABLE and reads_only_constants(node) for node in readers
        )
        return byte_size(stored) // len(readers) if all_fold else 0

    @cached_property
    def _holders(self) -> dict[Buffer | None, list[Value]]:
        holders: dict[Buffer | None, list[Value]] = defaultdict(list)
        for graph in self._model.graphs:
            for value in graph.values:
                if value.buffer is not None:
                    holders[value.buffer].append(value)
        return holders

    @cached_property
    def _limit(self) -> int:
        buffers = {value.buffer for value in self._graph.values}
        weights = sum(len(buffer) for buffer in buffers if buffer is not None)
        return max(_LEAST_ALLOWANCE, int(_SHARE_OF_WEIGHTS * weights))

    @cached_property
    def _demand(self) -> int:
        """What folding would add, without the folds that exceed the limit by themselves."""
        folded: set[Value] = set()
        demand = 0
        for node in self._graph.nodes:
            if node.op in FOLDED and all(v in folded or is_stored(v) for v in node.inputs if v):
                spent = [value for value in set(node.inputs) if value.sole_user]
                growth = sum(map(byte_size, node.outputs)) - sum(map(byte_size, spent))
                if growth <= self._limit:
                    folded.update(node.outputs)
                    demand += growth if growth > FREE_BYTES else 0
        return demand
