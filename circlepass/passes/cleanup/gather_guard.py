"""The arithmetic with which exporters let a GATHER take negative indices."""

from __future__ import annotations

from circlepass.ir import Node, Value
from circlepass.rewrite import Numbers, Pass, Patch, Rule


class GatherGuard(Rule):
    """GATHER(table, (i + n) mod n), where the table has n entries, becomes GATHER(table, i)."""

    roots = ("GATHER",)
    numbers = Numbers.QUANTIZED
    shares = True
    lossy = "indices that are negative or past the end no longer wrap around"

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        table, wrapped = node.inputs
        modulo = wrapped.made_by("FLOOR_MOD")
        add = modulo and modulo.inputs[0].made_by("ADD")
        if not modulo or not add or not table.shape:
            return None
        count = table.shape[node.option("axis")]
        for indices, offset in (add.inputs, add.inputs[::-1]):
            is_guard = count > 0 and offset.scalar == modulo.inputs[1].scalar == count
            if is_guard and indices.shape == wrapped.shape:
                return op.clone(node, [table, indices], like=node.output)
        return None


PASSES = [
    Pass(
        "remove_gather_guard",
        "Let a GATHER read its indices without the ADD and FLOOR_MOD that wrap them around.",
        GatherGuard,
    ),
]
