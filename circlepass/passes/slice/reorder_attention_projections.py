"""With few queries, it is less work to project those than all the keys and values.

    q (x W' + b)' = (q W) x' + q b        p (x W' + b) = (p x) W' + sum(p) b

Each head has its own rows of W, and all heads share the tokens x.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from circlepass.analysis.axes import joined, order_after
from circlepass.analysis.layers import Layer
from circlepass.analysis.symbols import Symbols, plain_shape
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import DYNAMIC, Node, Value
from circlepass.ops import VIEWS, Loop
from circlepass.passes.common.low_rank import viewed
from circlepass.passes.common.views import INEXPRESSIBLE, reshaped
from circlepass.rewrite import Pass, Patch, Rule, Stage, require


@dataclass(frozen=True)
class _Heads:
    """The right operand of a product, as a layer's result that is cut into heads."""

    layer: Layer
    batch: int
    count: int
    tokens: int
    are_keys: bool
    """The product sums over each head's features. For values it sums over the tokens."""

    @property
    def width(self) -> int:
        """The number of features of a token."""
        return self.layer.weights.dims[1]

    @property
    def depth(self) -> int:
        """The number of features of a head."""
        return self.layer.channels // self.count


class ProjectQueries(Rule):
    roots = ("BATCH_MATMUL",)
    stage = Stage.POLISH
    is_speculative = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        left, right = node.inputs
        if not left.shape or not right.shape or node.option("adj_x") or left.rank != right.rank:
            return None
        rows, columns = left.shape[-2], right.shape[-2:]
        if rows <= 0 or (DYNAMIC not in columns and 2 * rows > max(columns)):
            return None
        heads = _read_heads(node)
        if heads is None or (heads.tokens != DYNAMIC and 2 * rows > heads.tokens):
            return None
        layer = heads.layer
        require(layer.weights.is_const, "the projection's weights are quantized", layer.weights)
        require(can_reshape_to((heads.batch, heads.tokens)), INEXPRESSIBLE)
        result = (_scores if heads.are_keys else _mixture)(op, heads, left, rows)
        return reshaped(op, result, node.output.shape)


def _read_heads(product: Node) -> _Heads | None:
    left, right = product.inputs
    moves: list[Node] = []
    source = right
    while move := source.made_by(*VIEWS, "TRANSPOSE"):
        moves.insert(0, move)
        source = move.inputs[0]
    layer = Layer.of(source.producer, "FULLY_CONNECTED")
    if layer is None or layer.node.activation:
        return None
    symbols = Symbols()
    symbols.shape(layer.source)
    sizes, others = symbols.shape(right) or (), symbols.shape(left) or ()
    if sizes[:-2] != others[:-2] or 0 in sizes:
        return None
    order = order_after(moves, symbols) if moves else joined([Loop(prod(sizes), 1)])
    for features_last in (True, False):
        tokens, depth = sizes[-2:][:: 1 if features_last else -1]
        count, odd = divmod(layer.channels, depth)
        if odd or prod(sizes[:-2]) % count:
            continue
        batch = prod(sizes[:-2]) // count
        matrix = [Loop(tokens, layer.channels), Loop(depth, 1)][:: 1 if features_last else -1]
        if order == joined([Loop(batch, tokens * layer.channels), Loop(count, depth), *matrix]):
            batch, tokens = plain_shape((batch, tokens))
            return _Heads(
                layer, batch, count, tokens, features_last == bool(product.option("adj_y"))
            )
    return None


def _scores(op: Patch, heads: _Heads, queries: Value, rows: int) -> Value:
    shape = (heads.batch, heads.count, rows)
    queries = reshaped(op, queries, (*shape, heads.depth))
    projected = _by_head(op, heads, queries, backwards=True)
    together = reshaped(op, projected, (heads.batch, heads.count * rows, heads.width))
    scores = op.BATCH_MATMUL(together, _tokens(op, heads), adj_y=True)
    scores = reshaped(op, scores, (*shape, heads.tokens))
    if not heads.layer.bias_numbers.any():
        return scores
    return op.ADD(scores, op.SUM(op.MUL(queries, _bias(op, heads)), [3], keep_dims=True))


def _mixture(op: Patch, heads: _Heads, shares: Value, rows: int) -> Value:
    shape = (heads.batch, heads.count, rows)
    together = reshaped(op, shares, (heads.batch, heads.count * rows, heads.tokens))
    mixed = reshaped(op, op.BATCH_MATMUL(together, _tokens(op, heads)), (*shape, heads.width))
    result = _by_head(op, heads, mixed, backwards=False)
    if not heads.layer.bias_numbers.any():
        return result
    if shares.made_by("SOFTMAX"):
        return op.ADD(result, _bias(op, heads))
    sums = reshaped(op, op.SUM(together, [2], keep_dims=True), (*shape, 1))
    return op.ADD(result, op.MUL(sums, _bias(op, heads)))


def _by_head(op: Patch, heads: _Heads, x: Value, backwards: bool) -> Value:
    """[batch, heads, rows, any] through each head's weights. Not every runtime broadcasts those
    over a batch, so the batch joins the rows."""
    weights = viewed(op, heads.layer.weights, (1, heads.count, heads.depth, heads.width))
    if heads.batch == 1:
        return op.BATCH_MATMUL(x, weights, adj_y=not backwards)
    batch, count, rows, features = x.dims
    all_rows = DYNAMIC if batch == DYNAMIC else batch * rows
    x = reshaped(op, op.TRANSPOSE(x, [1, 0, 2, 3]), (1, count, all_rows, features))
    y = op.BATCH_MATMUL(x, weights, adj_y=not backwards)
    return op.TRANSPOSE(reshaped(op, y, (count, batch, rows, y.dims[-1])), [1, 0, 2, 3])


def _tokens(op: Patch, heads: _Heads) -> Value:
    return reshaped(op, heads.layer.source, (heads.batch, heads.tokens, heads.width))


def _bias(op: Patch, heads: _Heads) -> Value:
    return viewed(op, heads.layer.bias, (1, heads.count, 1, heads.depth))


PASSES = [
    Pass(
        "reorder_attention_projections",
        "Where attention has few queries, project those and not all keys and values.",
        ProjectQueries,
        # Elsewhere BATCH_MATMUL is a plain kernel, which may copy its weights into RAM.
    )
]
