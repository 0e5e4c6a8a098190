"""The copies around a BATCH_MATMUL that it can do without."""

from __future__ import annotations

import math

import numpy as np

from circlepass.graph import DType, Node, Shape, Value
from circlepass.graph.operators import VIEWS
from circlepass.passes.attention.recognise import only_rebatches, unbatched
from circlepass.passes.layout.views import permutation
from circlepass.rewrite import Pass, Patch, Rule

_MAX_RANK = 5
"""Of the kernels of BATCH_MATMUL."""
_ADJOINTS = ("adj_x", "adj_y")


def swaps_matrix_axes(node: Node) -> bool:
    order = permutation(node)
    return order is not None and len(order) > 1 and _swapped(order) == tuple(range(len(order)))


def reshaped(op: Patch, value: Value, shape: Shape) -> Value:
    """`value` in a fixed shape, without a view of a view."""
    while value.shape != shape and (view := value.made_by(*VIEWS)) and view.inputs[0].size:
        value = view.inputs[0]
    return value if value.shape == shape else op.RESHAPE(value, shape)


def _swapped(order: Shape) -> Shape:
    return (*order[:-2], order[-1], order[-2])


def _is_of_activations(product: Node) -> bool:
    """Products with weights are left to the rules for layers, and quantized ones alone."""
    return all(v.dtype is DType.FLOAT32 and v.rank and not v.is_const for v in product.inputs)


def _own_transpose(value: Value) -> Node | None:
    node = value.made_by("TRANSPOSE")
    return node if node and value.sole_user and permutation(node) else None


class TransposedOperand(Rule):
    """A swap of the matrix axes becomes an option. Kernels copy for `adj_x`, so a TRANSPOSE
    that is there anyway takes that over."""

    roots = ("BATCH_MATMUL",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if not _is_of_activations(node):
            return None
        for side, adjoint in enumerate(_ADJOINTS):
            operands, move = list(node.inputs), _own_transpose(node.inputs[side])
            if move is None or operands[0] is operands[1]:
                continue
            if swaps_matrix_axes(move):
                operands[side] = move.inputs[0]
            elif side == 0 and node.option(adjoint):
                operands[side] = op.TRANSPOSE(move.inputs[0], _swapped(permutation(move) or ()))
            else:
                continue
            return op.clone(node, operands, node.output, **{adjoint: not node.option(adjoint)})
        return None


class TransposedResult(Rule):
    """transpose(a @ b) is transpose(b) @ transpose(a), also past an added constant mask."""

    roots = ("TRANSPOSE",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        result, mask = node.inputs[0], None
        if not swaps_matrix_axes(node):
            return None
        if (add := result.made_by("ADD")) and result.sole_user and not add.activation:
            result, mask = sorted(add.inputs, key=lambda value: value.is_const)
            if mask.array is None or (mask.rank or 0) < 2 or not mask.sole_user:
                return None
        product = result.made_by("BATCH_MATMUL")
        if product is None or not result.sole_user or not _is_of_activations(product):
            return None
        a, b = product.inputs
        adj_x, adj_y = not product.option("adj_y"), not product.option("adj_x")
        if adj_x and not _own_transpose(b) and (b.size or math.inf) > (result.size or 0):
            return None
        flipped = op.clone(product, [b, a], adj_x=adj_x, adj_y=adj_y)
        if mask is None:
            return flipped
        return op.ADD(flipped, np.swapaxes(np.asarray(mask.array), -1, -2))


class RebatchedOperands(Rule):
    """Exporters flatten the batch dimensions for the product, which takes them as they are."""

    roots = ("BATCH_MATMUL",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        shape = node.output.static_shape
        if shape is None or not _is_of_activations(node):
            return None
        if any((value.static_shape or ())[:-2] != shape[:-2] for value in node.inputs):
            return None
        sources = [unbatched(v) if v.sole_user else v for v in node.inputs]
        user = node.output.sole_user
        last = user.output if user and user.op in VIEWS and user.output.size else node.output
        if not all(source.size for source in sources) or node.inputs[0] is node.inputs[1]:
            return None

        def views_needed(batch: Shape) -> float:
            before = sum(source.shape != _in_batch(source, batch) for source in sources)
            if last is node.output and _is_broadcast_back(node.output, batch):
                return before
            return before + (last.shape != (*batch, *shape[-2:]))

        choices = [(source.shape or ())[:-2] for source in sources]
        if user and last is not node.output and only_rebatches(user):
            choices.append((last.shape or ())[:-2])
        best = min([shape[:-2], *(b for b in choices if len(b) + 2 <= _MAX_RANK)], key=views_needed)
        if best == shape[:-2]:
            return None
        op.keep(*sources, *(each for v in node.inputs for each in _views_behind(v)))
        product = op.clone(node, [reshaped(op, each, _in_batch(each, best)) for each in sources])
        if user and last is node.output and _is_broadcast_back(node.output, best):
            inputs = [product if each is last else each for each in user.inputs]
            op.take_activation(user)
            op.replace(user.output, op.clone(user, inputs))
        else:
            op.replace(last, reshaped(op, product, last.shape or ()))
        return None


def _in_batch(matrices: Value, batch: Shape) -> Shape:
    return (*batch, *(matrices.shape or ())[-2:])


def _views_behind(value: Value) -> list[Value]:
    found = []
    while view := value.made_by(*VIEWS):
        found.append(value := view.inputs[0])
    return found


def _is_broadcast_back(result: Value, batch: Shape) -> bool:
    """Whether the one user of `result`, a mask's ADD say, gives it these batch dimensions."""
    user, shape = result.sole_user, _in_batch(result, batch)
    if user is None or user.op not in ("ADD", "MINIMUM", "MUL", "SUB"):
        return False
    padded = (1,) * (len(shape) - (result.rank or 0)) + (result.shape or ())
    return user.output.shape == shape == padded


class RepeatedHeads(Rule):
    """Grouped-query attention copies each key or value head for several query heads.

    Those query heads lie side by side, so they can be one taller matrix, and nothing is copied.
    """

    roots = ("BATCH_MATMUL",)
    spends = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        x, y = node.inputs
        left, right, shape = x.static_shape, y.static_shape, node.output.static_shape
        if not left or not right or not shape or not x.size or left[:-2] != right[:-2]:
            return None
        if node.option("adj_x") or not _is_of_activations(node) or not y.sole_user:
            return None
        while (view := y.made_by(*VIEWS)) and view.inputs[0].sole_user:
            y = view.inputs[0]
        heads = _repeated(y, right[-2] * right[-1])
        if heads is None:
            return None
        batch = (unbatched(heads).shape or ())[:-2]
        if (heads.shape or ())[-2:] != right[-2:] or len(batch) + 2 > _MAX_RANK:
            batch = ((heads.size or 0) // (right[-2] * right[-1]),)
        rows = x.size // (math.prod(batch) * left[-1])
        op.keep(*_views_behind(x), *_views_behind(heads))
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
        "simplify_batch_matmul",
        "Absorb or cancel the TRANSPOSE, RESHAPE and repeated heads around a BATCH_MATMUL.",
        *(TransposedOperand, TransposedResult, RepeatedHeads, RebatchedOperands),
    )
]
