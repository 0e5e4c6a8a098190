"""The time of an operator on a CPU, counted in multiplications inside a large product."""

from circlepass.analysis.work import FAST_TAPS, elements, products
from circlepass.ir import Node
from circlepass.ops import VIEWS, data_inputs

_CALL = 2000
_ELEMENT = 4
"""To read or write one."""
_SLOW_PRODUCT = 30
"""In a depthwise filter for which XNNPACK has no kernel."""


def cpu_time(node: Node) -> float:
    if node.op in VIEWS or all(each.is_const for each in node.inputs):
        return 0
    written = sum(map(elements, node.outputs))
    read = (
        written if node.op.endswith(("SLICE", "GATHER")) else sum(map(elements, data_inputs(node)))
    )
    is_slow = node.op == "DEPTHWISE_CONV_2D" and products(node) > FAST_TAPS * written
    return _CALL + products(node) * (_SLOW_PRODUCT if is_slow else 1) + _ELEMENT * (read + written)
