"""How a target estimates the time of an operator."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from math import fsum, prod
from typing import TypeAlias

from circlepass.analysis.work import elements, products, usual_shape
from circlepass.ir import Model, Node, Value
from circlepass.ir.constants import is_stored
from circlepass.ir.wiring import Wiring
from circlepass.ops import RECURRENT, VIEWS, data_inputs
from circlepass.targets.tables import AS_IT_IS, Slowdowns, Test

ArenaGrowth: TypeAlias = Callable[
    [Model, Collection[Node], Collection[Node], Mapping[Value, Value]], int
]
"""The bytes that a model needs more, given the old nodes, the new ones and the replaced values."""

CALL = 2000
ELEMENT = 2
"""The time to read or write one element."""
_PER_GATE = 50

_PLAIN_PRECISIONS = """
*: float32 !hybrid -> 1
*: int8 !1:int4 -> 0.5
"""


def is_free(node: Node) -> bool:
    return node.op in VIEWS or all(each.is_const for each in node.inputs)


def moved(node: Node) -> int:
    """The elements that it reads and writes, weights aside."""
    written = sum(map(elements, node.outputs))
    picks = node.op.endswith(("SLICE", "GATHER", "GATHER_ND", "LOOKUP"))
    return written + (written if picks else sum(map(elements, data_inputs(node))))


def recurrent_time(node: Node, per_product: float) -> float:
    """Each step calls two kernels for each matrix of weights, and works out each cell's gates."""
    matrices = [elements(each) for each in node.inputs[1:] if each.rank == 2 and is_stored(each)]
    outer = usual_shape(node.inputs[0])[:-1]
    steps = outer[0 if node.option("time_major") else 1] if len(outer) == 2 else 1
    gates = _PER_GATE * len(matrices) * sum(map(elements, node.outputs))
    return 2 * CALL * steps * len(matrices) + per_product * prod(outer) * sum(matrices) + gates


def cpu_time(node: Node) -> float:
    """The time on any CPU, counted in multiplications inside a large product."""
    if node.op in RECURRENT:
        return recurrent_time(node, 1)
    inner = [each for graph in node.subgraphs for each in graph.nodes if not each.subgraphs]
    own = 0 if is_free(node) else CALL + products(node) + ELEMENT * moved(node)
    return own + sum(map(cpu_time, inner))


@dataclass(frozen=True)
class CostModel:
    usual_time: Callable[[Node], float] = cpu_time
    """The time of one operator at its sizes, in a unit of the target's own."""
    slowdowns: Slowdowns = field(default_factory=Slowdowns)
    """The forms for which the target has only a slow kernel."""
    merges: Test = lambda *_: False
    """Whether an operator becomes part of its reader, and so takes no time."""
    counts_cycles: bool = False
    """The times are fitted to a compiler's count of cycles. They then tell for every operator
    whether another form is faster, and are good enough to justify requantizing."""
    precisions: Slowdowns = field(default_factory=lambda: Slowdowns(_PLAIN_PRECISIONS))
    """For the quantizer: the factor on `time` of each precision that the target is known to run.
    The first line that fits counts."""
    arena_growth: ArenaGrowth = lambda *_: 0
    """It is set for a runtime whose memory is fixed when the firmware is built."""

    def time(self, node: Node) -> float:
        return self.usual_time(node) * max(self.slowdowns.of(node), default=1)

    def total(self, nodes: Iterable[Node], wiring: Wiring = AS_IT_IS) -> float:
        """The sum is exact, so that the same operators in another order are no gain."""
        return fsum(self.time(node) for node in nodes if not self.merges(node, wiring))

    def may_be_slow(self, op: str) -> bool:
        return self.counts_cycles or self.slowdowns.concerns(op)

    def is_slow(self, node: Node) -> bool:
        """Whether it is worth looking for a faster form of `node`."""
        return self.counts_cycles or bool(self.slowdowns.of(node))
