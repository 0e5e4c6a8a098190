"""The time of an operator in LiteRT with XNNPACK, in the unit of `cpu_time`.

The figures are rounded from float32 timings on x86-64. tools/benchmark_costs.py compares them with
the real ones.
"""

from __future__ import annotations

from math import prod

from circlepass.analysis.axes import joined, permutation, permuted
from circlepass.analysis.work import FAST_TAPS, elements, products, usual_shape
from circlepass.ir import Node
from circlepass.ops import (
    BINARY,
    LAYERS,
    MOVEMENT,
    PADS,
    RECURRENT,
    REDUCTIONS,
    data,
    loops_of,
    rows,
)
from circlepass.targets.cost_model import CALL, ELEMENT, is_free, moved, recurrent_time

_PER_RESULT = {
    op: float(text)
    for ops, text in rows("""
    COS EXP GELU LOG LOGISTIC SIN TANH: 8
    RESIZE_BILINEAR: 15
    SELECT SELECT_V2 SOFTMAX: 24
    BROADCAST_TO MIRROR_PAD POW: 400
    """)
    for op in ops
}
"""The time for each element of the result, beyond the reading and writing."""

_ROW, _SLOW_ROW = 150, 650
"""The time to start on a run of neighbouring elements: in most kernels, and in those below."""
_SLOW_TO_START = ("PAD", "RESIZE_NEAREST_NEIGHBOR", "SOFTMAX")
_LANES = 16
"""A product computes this many channels at once."""
_TILE, _PER_TILED = 8, 7
"""A TRANSPOSE moves squares of this side, full or not, and takes this time for each element."""
_FEWEST_ROWS = 4
"""A product with fewer rows waits for its weights."""
_PACKING = 10
"""The time for each element of a right operand that is computed, and so is packed in every run."""
_DEPTHWISE, _TRANSPOSED, _ONE_CHANNEL = 2.5, 4, 26
"""The time of a multiplication in each kernel. The last is for depthwise filters of many taps."""
_RECURRENT = 4
"""The same in a recurrent layer, which XNNPACK leaves to LiteRT's own kernels."""
_ATTENTION = "odml.scaled_dot_product_attention"
"""XNNPACK has its own form of this composite, without the copies."""


def xnnpack_time(node: Node) -> float:
    if is_free(node):
        return 0
    if node.subgraphs:
        inner = [each for graph in node.subgraphs for each in graph.nodes]
        if node.option("name") == _ATTENTION:
            inner = [each for each in inner if each.op in LAYERS or each.op == "SOFTMAX"]
        return CALL + sum(xnnpack_time(each) for each in inner if not each.subgraphs)
    if not node.outputs:
        return CALL + ELEMENT * moved(node)
    if node.op in RECURRENT:
        return recurrent_time(node, _RECURRENT)
    written = sum(map(elements, node.outputs))
    if node.op in LAYERS:
        return CALL + _multiplying(node, written) + ELEMENT * written
    if node.op == "TRANSPOSE":
        return CALL + _transposing(node, written)
    row = _SLOW_ROW if node.op in _SLOW_TO_START else _ROW
    per_result = _PER_RESULT.get(node.op, 0)
    if node.op.endswith("POOL_2D"):
        per_result = 3 * node.option("filter_height") * node.option("filter_width")
    return CALL + ELEMENT * moved(node) + per_result * written + row * _rows(node)


def _multiplying(node: Node, written: int) -> float:
    count, weights = products(node), node.inputs[1]
    channels = max((1, *usual_shape(node.output)[-1:]))
    if node.op == "DEPTHWISE_CONV_2D":
        if count > FAST_TAPS * written:
            return count * _ONE_CHANNEL
        return (count * max(channels, _LANES) * _DEPTHWISE + written * _ROW) // channels
    if node.op == "TRANSPOSE_CONV":
        return count * _TRANSPOSED
    count = count // channels * max(channels, _LANES)
    is_packed = weights.is_const or weights.buffer is not None
    packing = 0 if is_packed else _PACKING * elements(weights)
    return max(count, _FEWEST_ROWS * elements(weights)) + packing


def _transposing(node: Node, written: int) -> float:
    """It copies whole runs if the last axis stays, and else tiles of the two last axes."""
    loops, axes = loops_of(usual_shape(node.inputs[0])), permutation(node)
    order = joined(permuted(loops, axes)) if axes and len(axes) == len(loops) else ()
    if len(order) < 2 or not written:
        return 2 * ELEMENT * written
    if order[-1].stride == 1:
        return 2 * ELEMENT * written + _ROW * written // order[-1].size
    sides = order[-1].size, min(order, key=lambda loop: loop.stride).size
    filled = prod(-(-side // _TILE) * _TILE for side in sides)
    return written // prod(sides) * (_SLOW_ROW + _PER_TILED * filled)


def _rows(node: Node) -> int:
    """How many runs of neighbouring elements its kernel goes through."""
    result = usual_shape(node.output)
    if node.op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SOFTMAX"):
        return prod(result[:-1])
    if node.op in PADS:  # Only axes that have no padding join into one run.
        return prod(result[: -max(1, _equal_tail(usual_shape(node.inputs[0]), result))])
    if node.op in BINARY:
        left, right = (usual_shape(each) for each in node.inputs[:2])
        if prod(left) == prod(right) or 1 in (prod(left), prod(right)):
            return 0
        small = min(left, right, key=prod)
        run = _equal_tail(small, result) or _equal_tail(small, (1,) * len(small))
        return prod(result[: len(result) - run])
    if node.op in MOVEMENT or node.op in REDUCTIONS:
        source = usual_shape(data(node))
        outer = prod(result[: max(0, len(result) - _equal_tail(source, result) - 1)])
        return outer * (len(node.inputs) if node.op == "CONCATENATION" else len(node.outputs))
    return 0


def _equal_tail(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    """How many of their last entries are equal."""
    pairs = [*zip(reversed(first), reversed(second), strict=False)]
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))
