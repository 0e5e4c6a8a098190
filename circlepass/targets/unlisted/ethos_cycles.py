"""The cycles of an operator on an Ethos-U, as Vela estimates them."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from circlepass.analysis.work import elements, products
from circlepass.ir import Node
from circlepass.ops import LAYERS, VIEWS, data, names
from circlepass.targets.unlisted.ethos_limits import sizes

_TABLES = names("ELU EXP GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC RSQRT TANH")
_FREE = VIEWS | names("SLICE SPLIT SPLIT_V STRIDED_SLICE UNPACK")
_HANDOVER = 5000
_CPU_ELEMENT = 30


@dataclass(frozen=True)
class Rates:
    """Cycles for each element."""

    element: float
    product: float
    matmul: float


def npu_cycles(node: Node, rates: Rates) -> float:
    if node.op in _FREE or not node.outputs:
        return 0
    count = max(prod(sizes(value)) for value in (data(node), node.output))
    if node.op in LAYERS:
        rate = rates.matmul if node.op == "BATCH_MATMUL" else rates.product
        work = products(node) * prod(sizes(node.output)) / max(elements(node.output), 1)
        return 100 + max(rate * work, rates.element * count)
    weight = {"ADD": 1.5, "SUB": 1.5, "MUL": 0.75, "SOFTMAX": 20, "SQUARED_DIFFERENCE": 11}
    return 50 + rates.element * weight.get(node.op, 1) * count


def cpu_cycles(node: Node) -> float:
    """A guess for a Cortex-M. Vela counts nothing for what it leaves there."""
    if node.op in VIEWS or not node.outputs:
        return _HANDOVER
    count = max(prod(sizes(value)) for value in (data(node), node.output))
    work = products(node) * prod(sizes(node.output)) / max(elements(node.output), 1)
    return _HANDOVER + _CPU_ELEMENT * count + 2 * work
