"""Keys and values that several query heads share."""

from __future__ import annotations

import math

from circlepass.analysis.attention import unbatched
from circlepass.ir import Node, Value
from circlepass.ops import VIEWS
from circlepass.passes.attention.products import MAX_RANK, ProductRule, is_of_activations, reshaped
from circlepass.rewrite import Pass, Patch


class RepeatedHeads(ProductRule):
    """Grouped-query attention copies each key or value head for several query heads.

    Those query heads lie side by side, so they can be one taller matrix, and nothing is copied.
    """

    spends = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        x, y = node.inputs
        left, right, shape = x.static_shape, y.static_shape, node.output.static_shape
        if not left or not right or not shape or not x.size or left[:-2] != right[:-2]:
            return None
        if node.option("adj_x") or not is_of_activations(node) or not y.sole_user:
            return None
        while (view := y.made_by(*VIEWS)) and view.inputs[0].sole_user:
            y = view.inputs[0]
        heads = _repeated(y, right[-2] * right[-1])
        if heads is None:
            return None
        batch = (unbatched(heads).shape or ())[:-2]
        if (heads.shape or ())[-2:] != right[-2:] or len(batch) + 2 > MAX_RANK:
            batch = ((heads.size or 0) // (right[-2] * right[-1]),)
        rows = x.size // (math.prod(batch) * left[-1])
        tall = reshaped(op, x, (*batch, rows, left[-1]))
        product = op.clone(node, [tall, reshaped(op, heads, (*batch, *right[-2:]))])
        return reshaped(op, product, shape)


def _repeated(value: Value, block: int) -> Value | None:
    """What `value` is made of, if it has each run of `block` elements several times in a row."""
    node = value.made_by("BROADCAST_TO", "MUL", "TILE")
    if node is None or node.activation:
        return None
    source = node.inputs[0]
    if node.op == "MUL":
        source, ones = sorted(node.inputs, key=lambda each: each.is_const)
        if ones.scalar != 1:
            return None
    before, after = source.static_shape, value.static_shape
    if before is None or after is None or len(before) != len(after):
        return None
    grown = [axis for axis, size in enumerate(before) if size != after[axis]]
    if len(grown) != 1 or before[grown[0]] != 1 or math.prod(before[grown[0] :]) != block:
        return None
    return source


PASSES = [
    Pass(
        "remove_repeated_kv_heads",
        "Let grouped query heads share their keys and values, which exporters copy for each.",
        RepeatedHeads,
    )
]
