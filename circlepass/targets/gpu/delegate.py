"""What the GPU delegates share: each runs one partition of a graph, as tensors of four axes."""

from __future__ import annotations

from dataclasses import dataclass, field

from circlepass.ir.node import Node
from circlepass.ir.value import Value
from circlepass.ir.wiring import Wiring
from circlepass.ops import EVALUABLE, VIEWS, names
from circlepass.targets.tables import Faults
from circlepass.targets.target import Target

_SMALL = 1024
_CONVERSIONS = VIEWS | names("BITCAST CAST IMAG REAL")
"""These give an input or an output another type or rank."""


@dataclass(frozen=True, eq=False)
class Kernels:
    """The kernels that a delegate runs on some devices."""

    name: str
    miscompiles: Faults
    """The forms that it may compute wrongly."""
    failures: Faults = field(default_factory=Faults)
    """The forms that never work. A model that hands it one of these has nothing to lose there."""
    is_fallback: bool = False
    """It lacks so much that its failures count only in the partition that is taken."""


@dataclass(frozen=True, repr=False, eq=False)
class Delegate(Target):
    """Its `types` and `limits` decide the partitions, whichever backend then runs the largest."""

    backends: tuple[Kernels, ...] = ()
    host: Target | None = None
    """The runtime that gets what the delegate leaves to the CPU."""
    binds_read_outputs_last: bool = False
    """Its runner hands out the graph outputs that an operator reads after all the others."""

    def leaves_to_cpu(self, node: Node) -> bool:
        return self.unsupported(node) is not None and node.op not in self.avoided

    def fails_on(self, node: Node) -> bool:
        if self.leaves_to_cpu(node):
            return self.host is not None and self.host.fails_on(node)
        return self.fault(node) is not None

    def allows_at_edge(self, node: Node) -> bool:
        converts = node.op in _CONVERSIONS and self.leaves_to_cpu(node)
        return converts and (node.inputs[0].is_input or not node.output.users)


def will_fold(value: Value, wiring: Wiring, depth: int = 8) -> bool:
    """Whether it comes of constants alone, by steps that no other reader could hold up."""
    node = value.made_by(*EVALUABLE)
    if value.is_const or node is None or not depth or not 0 < (value.size or 0) <= _SMALL:
        return value.is_const
    operands = [each for each in wiring.inputs(node) if each]
    is_private = len(wiring.readers(value)) == 1
    return is_private and all(will_fold(each, wiring, depth - 1) for each in operands)


def layout(value: Value) -> tuple[int, ...]:
    """Batch, height, width and channels. Below rank 4 the first axis is still the batch."""
    batch, *rest = value.shape or (1,)
    return (batch, *[1] * (3 - len(rest)), *rest)


def aligned(value: Value) -> tuple[int, ...]:
    """The four axes as broadcasting sees them."""
    return (1, 1, 1, 1, *value.dims)[-4:]


def is_by_channel(constant: Value) -> bool:
    return aligned(constant)[:3] == (1, 1, 1)
