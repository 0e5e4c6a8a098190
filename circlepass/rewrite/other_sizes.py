"""Two proofs that a patch which is right at the declared sizes is right at the others that run.

Both reduce a run at another size to runs at the declared one. The graph shows DYNAMIC for the sizes
in doubt.
"""

from __future__ import annotations

from collections.abc import Iterable

from circlepass.analysis.enforced import Bound, SizeBounds
from circlepass.analysis.resizing import Shapes, producers, reinferred
from circlepass.ir import Node, Value
from circlepass.ir.model import execution_order
from circlepass.ops import ELEMENTWISE, axis_sources, names
from circlepass.rewrite.region import Region

_IGNORE_REPEATS = ELEMENTWISE | names("MEAN REDUCE_MAX REDUCE_MIN")


def holds_at_other_sizes(region: Region, assumed: Shapes) -> bool:
    """Try both proofs. `assumed` holds the shapes of the operands as the rule saw them."""
    old = execution_order(region.nodes)
    kinds = {node.op for node in (*old, *region.new_nodes)}
    if not (kinds <= _IGNORE_REPEATS or "CONV_2D" in kinds):
        return False
    copies = reinferred([*old, *region.new_nodes])
    doubts = {
        (value, axis)
        for value in assumed.keys() - copies.keys()
        for axis, size in enumerate(assumed[value] or ())
        if value.shape is None or value.shape[axis] != size
    }
    pairs = region.patch.replacements.items()
    if not doubts or any(copies[a].shape != copies.get(b, b).shape for a, b in pairs):
        return False
    nodes = producers(copies.values())
    if kinds <= _IGNORE_REPEATS:
        return _only_broadcast(nodes[: len(old)], doubts)
    return all(axis + 1 == value.rank for value, axis in doubts) and _keep_groups(nodes)


def _only_broadcast(old: list[Node], doubts: set[tuple[Value, int]]) -> bool:
    """Whether the one other size is 1, which gives what that element gives when it is repeated."""
    bounds = set(SizeBounds([value for value, _ in doubts], old).of_inputs())
    return all((value, axis, Bound.AT_MOST) in bounds for value, axis in doubts)


def _keep_groups(nodes: list[Node]) -> bool:
    """More channels make groups, each of which gives some of the results of a declared input.

    That holds if the convolutions all read those channels and have as many results, and nothing
    else mixes or moves channels.
    """
    layers = [node for node in nodes if node.op == "CONV_2D"]
    if len({_channels(node.output) for node in layers}) != 1:
        return False
    is_first = all(_channels(node.inputs[0]) is None for node in layers)
    return is_first and _pass_channels(node for node in nodes if node.op != "CONV_2D")


def _channels(value: Value) -> int | None:
    return value.shape[-1] if value.shape and value.shape[-1] > 0 else None


def _pass_channels(nodes: Iterable[Node]) -> bool:
    for node in nodes:
        last = (axis_sources(node) or [None])[-1]
        if not last or any(axis + 1 != node.inputs[place].rank for place, axis in last.items()):
            return False
        # Whatever has channels of its own meets the groups only after the convolutions.
        if len({_channels(node.inputs[place]) for place in last}) > 1:
            return False
    return True
