"""The cost of some operators on a target: time, bytes, peak memory and error."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from circlepass.analysis.work import elements
from circlepass.ir import Node
from circlepass.ir.wiring import Wiring
from circlepass.targets.tables import AS_IT_IS
from circlepass.targets.target import Target


@dataclass
class Cost:
    """Each figure is worked out when it is first read, since most decisions need few."""

    target: Target
    nodes: Collection[Node]
    wiring: Wiring = AS_IT_IS
    bytes: int = 0
    """What the nodes add to the file, beyond the form that they replace."""
    has_error: bool = False
    """The nodes requantize, and so give other values than that form."""

    @cached_property
    def time(self) -> float:
        return self.target.cost.total(self.nodes, self.wiring)

    @cached_property
    def peak_memory(self) -> int:
        """The most bytes of computed tensors that one of the nodes needs at once."""
        return max(map(_working_bytes, self.nodes), default=0)

    @cached_property
    def slow_kernels(self) -> int:
        return sum(bool(self.target.cost.slowdowns.of(node)) for node in self.nodes)

    @cached_property
    def unsupported(self) -> list[Node]:
        return [node for node in self.nodes if self.target.unsupported(node)]


def _working_bytes(node: Node) -> int:
    computed = {value for value in (*node.inputs, *node.outputs) if value and not value.buffer}
    return sum(elements(value) * (value.dtype.bits or 8) // 8 for value in computed)
