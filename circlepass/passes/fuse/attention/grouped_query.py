"""Keys and values that several query heads share."""

from __future__ import annotations

import math

from circlepass.analysis.attention import unbatched
from circlepass.passes.common.views import reshaped
from circlepass.passes.fuse.attention.products import MAX_RANK, matmul
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, constant, ops, require, viewed


class RepeatedHeads(Pattern):
    """Let grouped query heads share their keys and values, without copies.

    Grouped-query attention copies each key or value head for several query heads.

    Those query heads lie side by side, so they can be one taller matrix, and nothing is copied.
    """

    name = "remove_repeated_kv_heads"

    def pattern(self, queries: Expr, heads: Expr) -> Expr:
        copied = ops("BROADCAST_TO", "TILE")(heads, ...).named("copy")
        multiplied = ops.MUL(heads, constant().where(scalar=1)).named("copy")
        return matmul(queries, viewed(copied | multiplied))

    def replacement(
        self, op: Patch, product: Node, copy: Node, queries: Value, heads: Value
    ) -> Value | None:
        left, right = (each.dims for each in product.inputs)
        before, after = heads.dims, copy.output.dims
        grown = [axis for axis, size in enumerate(before) if (size,) != after[axis:][:1]]
        if len(before) != len(after) or len(grown) != 1 or left[:-2] != right[:-2]:
            return None
        sizes = [each.size for each in (heads, copy.output, *product.inputs, product.output)]
        require(all(sizes), "the heads can be regrouped only at fixed sizes")
        require(not product.option("adj_x"), "the queries are transposed", queries)
        matrix = math.prod(right[-2:])
        is_adjacent = before[grown[0]] == 1 and math.prod(before[grown[0] :]) == matrix
        require(is_adjacent, "the copies of a head do not lie side by side", copy.output)
        batch = unbatched(heads).dims[:-2]
        if before[-2:] != right[-2:] or len(batch) + 2 > MAX_RANK:
            batch = (math.prod(before) // matrix,)
        rows = math.prod(left[:-1]) // math.prod(batch)
        tall = reshaped(op, queries, (*batch, rows, left[-1]))
        result = op.clone(product, [tall, reshaped(op, heads, (*batch, *right[-2:]))])
        return reshaped(op, result, product.output.shape)
