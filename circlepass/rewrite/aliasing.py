"""Keeps patches clear of a fault in the memory planner of LiteRT.

There a RESHAPE shares its input's memory, and arithmetic overwrites an input that nothing else
reads. The planner counts the readers of that input and of the memory's first owner, but not those
of the tensors in between. They then read overwritten numbers.
"""

from __future__ import annotations

from collections.abc import Iterable

from circlepass.graph import Node, Value
from circlepass.graph.operators import VIEWS, names
from circlepass.rewrite.patch import Miss
from circlepass.rewrite.region import Region

_OVERWRITE = names("ADD DIV MUL SOFTMAX SUB")
_REACH = 4
_MANY_READERS = 16


def check_aliasing(region: Region) -> None:
    """Raise a Miss if the patch would lead the planner into that fault."""
    replacements = region.patch.replacements
    made = [value for node in region.new_nodes for value in node.outputs]
    after = _Wiring(region).spoiled([*region.read, *made])
    if after:
        old = [value for node in region.nodes for value in node.outputs]
        if len(after) > len(_Wiring(None).spoiled([*region.read, *old])):
            reason = "LiteRT would overwrite a value that is still needed, through a RESHAPE of it"
            raise Miss(reason, next(iter(replacements)))


class _Wiring:
    """Who reads what: as it is, or as it will be after the patch of `region`."""

    def __init__(self, region: Region | None) -> None:
        self._replaced = region.patch.replacements if region else {}
        self._dying = region.nodes.keys() - region.surviving if region else set()
        self._new_readers: dict[Value, dict[Node, None]] = {}
        self._olds: dict[Value, list[Value]] = {}
        for node in region.new_nodes if region else ():
            for value in node.inputs:
                self._new_readers.setdefault(value, {})[node] = None
        for old, new in self._replaced.items():
            self._olds.setdefault(new, []).append(old)

    def spoiled(self, changed: Iterable[Value]) -> set[Value]:
        """The views at or shortly below `changed` that are overwritten while others need them."""
        found, values = set(), set(changed)
        for _ in range(_REACH):
            steps = [
                (value, node)
                for value in values
                if value.buffer is None
                for node in self._readers(value) or ()
                if node.op in VIEWS or node.op in _OVERWRITE
            ]
            found |= {
                value
                for value, node in steps
                if value.made_by(*VIEWS)
                and self._overwrites(node, value)
                and self._is_missed(value)
            }
            values = {self._replaced.get(node.output, node.output) for _, node in steps}
        return found

    def _inputs(self, node: Node) -> list[Value]:
        return [self._replaced.get(value, value) for value in node.inputs]

    def _aliases(self, value: Value) -> list[Value]:
        return [value, *self._olds.get(value, ())]

    def _readers(self, value: Value) -> list[Node] | None:
        """None if there are too many to list."""
        aliases = self._aliases(value)
        if sum(len(each.users) for each in aliases) > _MANY_READERS + len(self._dying):
            return None
        staying = [node for each in aliases for node in each.users if node not in self._dying]
        return [*staying, *self._new_readers.get(value, ())]

    def _is_output(self, value: Value) -> bool:
        return any(each.is_output for each in self._aliases(value))

    def _is_read_once(self, value: Value) -> bool:
        readers = self._readers(value)
        if readers is None or len(readers) != 1 or self._is_output(value):
            return False
        return self._inputs(readers[0]).count(value) == 1

    def _may_share(self, node: Node, value: Value) -> bool:
        return value.producer is not None and not self._is_output(node.output)

    def _overwrites(self, node: Node, value: Value) -> bool:
        if node.op not in _OVERWRITE or not self._may_share(node, value):
            return False
        return value.size == node.output.size != 1 and self._is_read_once(value)

    def _is_missed(self, value: Value) -> bool:
        """Whether a tensor between the view `value` and its memory's owner has another reader."""
        is_shared = False
        for _ in range(_MANY_READERS):
            view = value.made_by(*VIEWS)
            if view is None or not self._may_share(view, self._inputs(view)[0]):
                break
            is_shared = is_shared or not self._is_read_once(value)
            value = self._inputs(view)[0]
        node = value.producer
        if node is not None and any(self._overwrites(node, each) for each in self._inputs(node)):
            return is_shared or not self._is_read_once(value)
        return is_shared and self._is_read_once(value)
