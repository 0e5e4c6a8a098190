"""Keeps patches clear of a fault in the memory planner of LiteRT.

There a RESHAPE shares its input's memory, and arithmetic overwrites an input that nothing else
reads. The planner counts the readers of that input and of the memory's first owner, but not those
of the tensors in between. They then read overwritten numbers.
"""

from __future__ import annotations

from collections.abc import Iterable

from circlepass.analysis.failure import MatchFailure
from circlepass.ir import Node, Value
from circlepass.ir.wiring import Wiring
from circlepass.ops import VIEWS, names
from circlepass.rewrite.region import Region

_OVERWRITE = names("ADD DIV MUL SOFTMAX SUB")
_REACH = 4
_LONGEST_CHAIN = 16


def check_aliasing(region: Region, wiring: Wiring) -> None:
    """Raise if the patch would lead the planner into that fault. `wiring` is after it."""
    replacements = region.patch.replacements
    made = [value for node in region.new_nodes for value in node.outputs]
    after = _Planner(wiring).spoiled([*region.read, *made])
    if after:
        old = [value for node in region.nodes for value in node.outputs]
        if len(after) > len(_Planner(Wiring()).spoiled([*region.read, *old])):
            reason = "LiteRT would overwrite a value that is still needed, through a RESHAPE of it"
            raise MatchFailure(reason, next(iter(replacements)))


class _Planner:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring

    def spoiled(self, changed: Iterable[Value]) -> set[Value]:
        """The views at or shortly below `changed` that are overwritten while others need them."""
        found, values = set(), set(changed)
        for _ in range(_REACH):
            steps = [
                (value, node)
                for value in values
                if value.buffer is None
                for node in self._wiring.readers(value)
                if node.op in VIEWS or node.op in _OVERWRITE
            ]
            found |= {
                value
                for value, node in steps
                if value.made_by(*VIEWS)
                and self._overwrites(node, value)
                and self._is_missed(value)
            }
            values = {self._wiring.result(node) for _, node in steps}
        return found

    def _is_read_once(self, value: Value) -> bool:
        readers = self._wiring.readers(value)
        if len(readers) != 1 or self._wiring.is_output(value):
            return False
        return self._wiring.inputs(readers[0]).count(value) == 1

    def _may_share(self, node: Node, value: Value) -> bool:
        return value.producer is not None and not self._wiring.is_output(node.output)

    def _overwrites(self, node: Node, value: Value) -> bool:
        if node.op not in _OVERWRITE or not self._may_share(node, value):
            return False
        return value.size == node.output.size != 1 and self._is_read_once(value)

    def _is_missed(self, value: Value) -> bool:
        """Whether a tensor between the view `value` and its memory's owner has another reader."""
        is_shared = False
        for _ in range(_LONGEST_CHAIN):
            view = value.made_by(*VIEWS)
            if view is None or not self._may_share(view, self._wiring.inputs(view)[0]):
                break
            is_shared = is_shared or not self._is_read_once(value)
            value = self._wiring.inputs(view)[0]
        node = value.producer
        if node is not None and any(
            self._overwrites(node, each) for each in self._wiring.inputs(node)
        ):
            return is_shared or not self._is_read_once(value)
        return is_shared and self._is_read_once(value)
