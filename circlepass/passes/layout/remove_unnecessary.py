"""Removes operators whose result is their input."""

from __future__ import annotations

from circlepass.analysis.views import has_same_shape, reshaped_input
from circlepass.ir import Node, Value
from circlepass.passes.common.views import can_stand_for, passed_on, stand_in
from circlepass.passes.layout.cancel import CancelAcross
from circlepass.rewrite import Numbers, Pass, Patch, Rule


class RemoveIdentity(Rule):
    numbers = Numbers.EXACT

    def __init__(self, *kinds: str) -> None:
        self.roots = kinds

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        source, result = reshaped_input(node), node.output
        if source is None or source.shape is None:
            return None
        if source.shape != result.shape:
            if "SPLIT" not in node.op:
                return None
            # A SPLIT_V insists on the size of its one part, and so does a RESHAPE. A SPLIT does
            # not, so its shape is stale: the guards refuse that, and the engine looks again.
            op.stop_at(*node.inputs)
            return stand_in(op, source, result) if node.op == "SPLIT_V" else source
        # These can also shift sizes from one dynamic axis to another.
        shifts = node.op == "RESHAPE" or node.option("new_axis_mask")
        if shifts and not (can_stand_for(source, result) and has_same_shape(source, result)):
            return None
        op.stop_at(*node.inputs)
        return passed_on(op, source, result)


PASSES = [
    Pass(
        "remove_unnecessary_reshape",
        "Remove a RESHAPE that changes nothing, and those around elementwise operators.",
        RemoveIdentity("RESHAPE"),
        CancelAcross("RESHAPE"),
    ),
    Pass(
        "remove_unnecessary_slice",
        "Remove a SLICE of everything, or a REVERSE_V2 of axes of size 1.",
        RemoveIdentity("REVERSE_V2", "SLICE"),
    ),
    Pass(
        "remove_unnecessary_split",
        "Remove a SPLIT or SPLIT_V into one part.",
        RemoveIdentity("SPLIT", "SPLIT_V"),
    ),
    Pass(
        "remove_unnecessary_strided_slice",
        "Remove a STRIDED_SLICE of everything.",
        RemoveIdentity("STRIDED_SLICE"),
    ),
]
