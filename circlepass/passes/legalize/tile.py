"""TILE, and a join of many tensors, as joins of few."""

from circlepass.passes.common.views import JOINED_AT_ONCE, joined
from circlepass.patterns import Node, Patch, Value, require
from circlepass.rewrite.workaround import Workaround


class Copies(Workaround):
    """Lower TILE to CONCATENATION."""

    name = "decompose_tile"
    roots = ("TILE",)

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, counts = node.inputs[0], require(node.inputs[1].ints, "its counts are computed")
        require(min(counts) > 0, "it makes no copy at all")
        for axis, count in enumerate(counts):
            x = _repeated(op, x, axis, count)
        return x if max(counts) > 1 else None


class FewAtOnce(Workaround):
    """Lower a CONCATENATION of many tensors to a tree of shorter ones."""

    name = "decompose_long_concatenation"
    roots = ("CONCATENATION",)

    def lower(self, op: Patch, node: Node) -> Value | None:
        is_long = len(node.inputs) > JOINED_AT_ONCE and not node.activation
        return joined(op, node.inputs, node.option("axis")) if is_long else None


def _repeated(op: Patch, x: Value, axis: int, count: int) -> Value:
    if count > JOINED_AT_ONCE:
        parts = [_repeated(op, x, axis, count // 4)] * 4 + [x] * (count % 4)
    else:
        parts = [x] * count
    return op.CONCATENATION(*parts, axis=axis) if count > 1 else x
