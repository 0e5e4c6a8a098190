"""Moves operators to the other side of RESHAPEs or TRANSPOSEs, where fewer of those are left."""

from __future__ import annotations

from circlepass.analysis.axes import inverse, permutation
from circlepass.ir import Node, Value
from circlepass.passes.layout.island import MANY_USERS, LayoutIsland, layout_across
from circlepass.passes.layout.rebuilding import MOVABLE
from circlepass.rewrite import MatchFailure, Numbers, Pass, Patch, Rule

_LARGEST_ISLAND = 32


class CancelAcross(Rule):
    """Each rewrite leaves fewer operators, and transposes no more elements than before."""

    numbers = Numbers.QUANTIZED
    shares = True

    def __init__(self, mover: str) -> None:
        self.roots = (mover,)

    def rewrite(self, op: Patch, node: Node) -> None:
        for inner in (node.output, node.inputs[0]):
            nearby = _surroundings(node, inner)
            layout = layout_across(node, inner) if nearby else None
            if layout is None:
                continue
            trial = LayoutIsland(op, layout)
            costs = [trial.add(each) for each in nearby]
            gains = [(c, n) for n, c in enumerate(costs, 1) if c.operators < 0 and c.copied <= 0]
            if gains:
                island = LayoutIsland(op, layout)
                for each in nearby[: min(gains)[1]]:
                    island.add(each)
                island.move()
                return
        if between := _enclosed(node):
            raise MatchFailure(f"this {between.kind} cannot change its layout", between.output)


def _enclosed(mover: Node) -> Node | None:
    """An operator of a movable kind that alone lies between a TRANSPOSE and its inverse."""
    axes, between = permutation(mover), mover.output.sole_user
    back = between.output.sole_user if between and between.op in MOVABLE else None
    return between if axes and back and permutation(back) == inverse(axes) else None


def _surroundings(mover: Node, start: Value) -> list[Node]:
    """The movable operators around `start`, nearest first. Empty unless they meet another mover."""
    values, meets_mover = [start], False
    nodes: dict[Node, None] = {}
    for value in values:
        users = value.users if len(value.users) <= MANY_USERS else ()
        for node in (value.producer, *users):
            if node is None or node is mover or node in nodes:
                continue
            if node.op in MOVABLE and len(nodes) < _LARGEST_ISLAND:
                nodes[node] = None
                values += [
                    each for each in node.inputs if each.buffer is None and not each.is_const
                ]
                values += node.outputs
            meets_mover = meets_mover or node.op in ("RESHAPE", mover.op)
    return list(nodes) if meets_mover else []


PASSES = [
    Pass(
        "cancel_transposes",
        "Cancel and merge TRANSPOSEs across the operators between them that work in any layout.",
        CancelAcross("TRANSPOSE"),
    )
]
