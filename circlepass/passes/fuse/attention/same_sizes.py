"""With dynamic shapes, each layer measures its own scores and builds its own causal mask.

Once all layers read the same sizes, their masks are common subexpressions.
"""

from __future__ import annotations

from circlepass.analysis.sizes import SHAPE_ARITHMETIC, Sizes, is_small_integer
from circlepass.ir import Node, Value
from circlepass.rewrite import Numbers, Patch, Rule, Stage

_MAX_ANCESTORS = 256


class SameSizes(Rule):
    """Measure each dynamic size once, so that layers can share the masks built from it."""

    name = "share_dynamic_sizes"
    roots = SHAPE_ARITHMETIC - {"UNPACK"}
    stage = Stage.PREPARE
    numbers = Numbers.EXACT

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        value, memory = node.output, op.context.memory
        if not is_small_integer(value) or value.is_visible or node.is_stateful or node.activation:
            return None
        sizes = op.context.remembered(Sizes)
        elements = sizes.elements(value) if sizes.is_measured and sizes.is_trusted(value) else None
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
