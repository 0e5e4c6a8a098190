"""The time of an operator on a CPU, counted in multiplications inside a large product."""

from circlepass.analysis.work import elements, products
from circlepass.ir import Node
from circlepass.ops import VIEWS, data_inputs

CALL = 2000
ELEMENT = 2
"""To read or write one."""


def is_free(node: Node) -> bool:
    return node.op in VIEWS or all(each.is_const for each in node.inputs)


def moved(node: Node) -> int:
    """The elements that it reads and writes, weights aside."""
    written = sum(map(elements, node.outputs))
    picks = node.op.endswith(("SLICE", "GATHER", "GATHER_ND", "LOOKUP"))
    return written + (written if picks else sum(map(elements, data_inputs(node))))


def cpu_time(node: Node) -> float:
    inner = [each for graph in node.subgraphs for each in graph.nodes if not each.subgraphs]
    own = 0 if is_free(node) else CALL + products(node) + ELEMENT * moved(node)
    return own + sum(map(cpu_time, inner))
