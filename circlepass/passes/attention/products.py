"""The copies around a BATCH_MATMUL that it can do without."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from circlepass.analysis.attention import only_rebatches, unbatched
from circlepass.analysis.axes import permutation
from circlepass.ir import DType, Node, Shape, Value
from circlepass.ops import VIEWS
from circlepass.rewrite import Pass, Patch, Rule, Stage

MAX_RANK = 4
"""Up to which every runtime has BATCH_MATMUL."""
_ADJOINTS = ("adj_x", "adj_y")


def swaps_matrix_axes(node: Node) -> bool:
    order = permutation(node)
    return order is not None and len(order) > 1 and _swapped(order) == tuple(range(len(order)))


def reshaped(op: Patch, value: Value, shape: Shape) -> Value:
    """`value` in a fixed shape, without a view of a view."""
    while value.shape != shape and (view := value.made_by(*VIEWS)) and view.inputs[0].size:
        op.keep(value)
        value = view.inputs[0]
    return value if value.shape == shape else op.RESHAPE(value, shape)


def _swapped(order: Shape) -> Shape:
    return (*order[:-2], order[-1], order[-2])


def is_of_activations(product: Node) -> bool:
    """Products with weights are left to the rules for layers, and quantized ones alone."""
    return all(v.dtype is DType.FLOAT32 and v.rank and not v.is_const for v in product.inputs)


def _own_transpose(value: Value) -> Node | None:
    node = value.made_by("TRANSPOSE")
    return node if node and value.sole_user and permutation(node) else None


class ProductRule(Rule):
    roots: Collection[str] = ("BATCH_MATMUL",)
    stage = Stage.RECOGNISE  # Before the layout rules merge these copies with their neighbours.


class TransposedOperand(ProductRule):
    """A swap of the matrix axes becomes an option. Kernels copy for `adj_x`, so a TRANSPOSE
    that is there anyway takes that over."""

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if not is_of_activations(node):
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


class TransposedResult(ProductRule):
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
        if product is None or not result.sole_user or not is_of_activations(product):
            return None
        a, b = product.inputs
        adj_x, adj_y = not product.option("adj_y"), not product.option("adj_x")
        if adj_x and not _own_transpose(b) and (b.size or math.inf) > (result.size or 0):
            return None
        if a.size and b.size and result.size and a.size > b.size + result.size:
            return None  # Kernels pack the right operand, which would cost more than is saved.
        flipped = op.clone(product, [b, a], adj_x=adj_x, adj_y=adj_y)
        if mask is None:
            return flipped
        return op.ADD(flipped, np.swapaxes(np.asarray(mask.array), -1, -2))


class RebatchedOperands(ProductRule):
    """Exporters flatten the batch dimensions for the product, which takes them as they are."""

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        shape = node.output.static_shape
        if shape is None or not is_of_activations(node):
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
            return before + (last.shape != (*batch, *shape[-2:]))

        choices = [(source.shape or ())[:-2] for source in sources]
        if user and last is not node.output and only_rebatches(user):
            choices.append((last.shape or ())[:-2])
        best = min([shape[:-2], *(b for b in choices if len(b) + 2 <= MAX_RANK)], key=views_needed)
        if best == shape[:-2]:
            return None
        product = op.clone(
            node, [reshaped(op, each, _in_batch(each, best)) for each in node.inputs]
        )
        op.replace(last, reshaped(op, product, last.shape or ()))
        return None


def _in_batch(matrices: Value, batch: Shape) -> Shape:
    return (*batch, *(matrices.shape or ())[-2:])


class BroadcastBack(ProductRule):
    """A product loses its batch of one to a RESHAPE, and the mask's ADD gives it back."""

    roots = ("ADD", "MINIMUM", "MUL", "SUB")

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        for operand in node.inputs:
            view = operand.made_by(*VIEWS)
            if view is None or not operand.sole_user or operand.dtype is not DType.FLOAT32:
                continue
            product, shape = view.inputs[0], node.output.static_shape
            drops_ones = shape and shape[-(operand.rank or 1) :] == operand.shape
            if drops_ones and product.shape == shape and product.made_by("BATCH_MATMUL"):
                op.stop_at(*view.inputs)
                return op.clone(node, [product if v is operand else v for v in node.inputs])
        return None


class RebatchedSoftmax(ProductRule):
    """What is left between two products once both have their batch dimensions back."""

    roots = VIEWS

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        softmax = node.inputs[0].made_by("SOFTMAX")
        view = softmax.inputs[0].made_by(*VIEWS) if softmax else None
        if softmax is None or view is None or node.output.dtype is not DType.FLOAT32:
            return None
        scores, shape = view.inputs[0], node.output.static_shape
        if not shape or scores.shape != shape or (view.output.shape or ())[-1:] != shape[-1:]:
            return None
        if not view.output.sole_user or not softmax.output.sole_user:
            return None
        op.stop_at(*node.inputs[1:], *view.inputs[1:])
        return op.clone(softmax, [scores])


PASSES = [
    Pass(
        "simplify_batch_matmul",
        "Absorb or cancel the TRANSPOSE and RESHAPE operators around a BATCH_MATMUL.",
        *(TransposedOperand, TransposedResult, RebatchedOperands, RebatchedSoftmax, BroadcastBack),
    )
]
