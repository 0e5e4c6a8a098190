"""Moves a RESHAPE or TRANSPOSE below the operator that reads it, whether or not that saves one."""

from __future__ import annotations

from circlepass.ir import Node
from circlepass.ops import BINARY, UNARY, data_inputs
from circlepass.passes.layout.island import LayoutIsland, layout_across
from circlepass.rewrite import Numbers, Pass, Patch, Rule
from circlepass.rewrite.guards.structure import require_unshared


class Forward(Rule):
    """It never adds a mover, so it cannot fight the rules that remove them."""

    numbers = Numbers.QUANTIZED
    shares = True

    def __init__(self, mover: str, *also: str) -> None:
        self.roots, self._mover = UNARY.union(BINARY, also), mover

    def rewrite(self, op: Patch, node: Node) -> None:
        for value in data_inputs(node):
            mover = value.made_by(self._mover) if value.sole_user else None
            if mover and (layout := layout_across(mover, value)):
                island = LayoutIsland(op, layout, absorbs=False)
                if island.add(node).operators <= 0:
                    island.move()
                    return
        for value in data_inputs(node):
            if value.made_by(self._mover):
                require_unshared(value)


PASSES = [
    Pass(
        "forward_reshape_to_unaryop",
        "Move a RESHAPE below the elementwise operator or MEAN that reads it.",
        Forward("RESHAPE", "MEAN"),
    ),
    Pass(
        "forward_transpose_op",
        "Move a TRANSPOSE below the elementwise operator that reads it.",
        Forward("TRANSPOSE"),
    ),
]
