"""Writes each operator that only changes a shape as RESHAPE, so that neighbours can merge."""

from __future__ import annotations

from circlepass.analysis.views import reshaped_input
from circlepass.ir import Node, Value
from circlepass.passes.common.views import INEXPRESSIBLE, stand_in
from circlepass.rewrite import Numbers, Pass, Patch, Rule, require


class ToReshape(Rule):
    numbers = Numbers.EXACT

    def __init__(self, kind: str) -> None:
        self.roots = (kind,)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        source = reshaped_input(node)
        if source is None:
            return None
        op.stop_at(*node.inputs)
        return require(stand_in(op, source, node.output), INEXPRESSIBLE)


PASSES = [
    Pass(f"substitute_{kind.lower()}_to_reshape", f"Turn {which} into RESHAPE.", ToReshape(kind))
    for kind, which in {
        "EXPAND_DIMS": "EXPAND_DIMS",
        "PACK": "a PACK of one tensor",
        "SQUEEZE": "SQUEEZE",
        "STRIDED_SLICE": "a STRIDED_SLICE that only adds or drops axes of size 1",
        "TRANSPOSE": "a TRANSPOSE that only moves axes of size 1",
        "UNPACK": "an UNPACK into one tensor",
    }.items()
]
