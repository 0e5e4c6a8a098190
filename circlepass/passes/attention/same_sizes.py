"""With dynamic shapes, each layer measures its own scores and builds its own causal mask.

Once all layers read the same sizes, their masks are common subexpressions.
"""

from __future__ import annotations

from itertools import zip_longest

from circlepass.analysis.sizes import SHAPE_ARITHMETIC, Sizes, is_small_integer
from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ops import BINARY
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage

_MAX_ANCESTORS = 256


class _SizesThroughAttention(Sizes):
    """Also follows the SPLIT into queries, keys and values, and keeps the sequence length
    where a padding mask, whose sizes are its own, leaves other axes in doubt."""

    def _traced(self, node: Node) -> Shape | None:
        if node.op == "SPLIT":
            axis, whole = node.inputs[0].ints, self.shape(node.inputs[1])
            if not axis or not whole:
                return None
            return tuple(DYNAMIC if n == axis[0] % len(whole) else s for n, s in enumerate(whole))
        if node.op != "BATCH_MATMUL" and node.op not in BINARY:
            return super()._traced(node)
        left, right = map(self.shape, node.inputs)
        if left is None or right is None:
            return None
        if node.op in BINARY:
            return _broadcast(left, right)
        rows = left[-1 if node.option("adj_x") else -2]
        columns = right[-2 if node.option("adj_y") else -1]
        return (*_broadcast(left[:-2], right[:-2]), rows, columns)


def _broadcast(left: Shape, right: Shape) -> Shape:
    """Of two sizes that are not known to be equal, either may turn out to be 1."""
    pairs = zip_longest(left[::-1], right[::-1], fillvalue=1)
    return tuple(b if a == 1 else a if b in (1, a) else DYNAMIC for a, b in pairs)[::-1]


class SameSizes(Rule):
    roots = SHAPE_ARITHMETIC - {"UNPACK"}
    stage = Stage.PREPARE
    numbers = Numbers.EXACT

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        value, memory = node.output, op.context.memory
        if not is_small_integer(value) or value.is_visible or node.is_stateful or node.activation:
            return None
        if SameSizes not in memory:
            is_measured = any(each.op == "SHAPE" for each in op.context.graph.nodes)
            memory[SameSizes] = _SizesThroughAttention(op.context) if is_measured else None
        sizes: Sizes | None = memory[SameSizes]
        elements = sizes.elements(value) if sizes and sizes.is_trusted(value) else None
        if not elements or None in elements:
            return None
        key = SameSizes, value.dtype, value.shape, elements
        first: Value = memory.setdefault(key, value)
        if first.producer is None or first.producer.graph is None:
            first = memory[key] = value
        if first is value or _may_depend(first, value):
            return None
        op.stop_at(*node.inputs)
        return first


def _may_depend(value: Value, other: Value) -> bool:
    pending, seen = [value], {value}
    while pending and len(seen) <= _MAX_ANCESTORS:
        if node := pending.pop().producer:
            fresh = [each for each in node.inputs if each not in seen]
            seen.update(fresh)
            pending += fresh
    return bool(pending) or other in seen


PASSES = [
    Pass(
        "share_dynamic_sizes",
        "Measure each dynamic size once, so that layers can share the masks built from it.",
        SameSizes,
    )
]
