"""The copies around a BATCH_MATMUL that it can do without."""

from __future__ import annotations

import math

import numpy as np

from circlepass.analysis.attention import only_rebatches, unbatched
from circlepass.analysis.axes import permutation
from circlepass.ir import DType, Shape
from circlepass.ir.constants import is_stored
from circlepass.ops import VIEWS
from circlepass.ops.quantization import quant_params
from circlepass.passes.common.views import reshaped
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, constant, ops
from circlepass.rewrite import Numbers, Pass, Rule, Stage

MAX_RANK = 4
"""Every runtime has BATCH_MATMUL up to this rank."""
_VIEW = ops(*VIEWS)


def swaps_matrix_axes(value: Value) -> bool:
    order = permutation(value.producer) if value.producer else None
    return order is not None and len(order) > 1 and _swapped(order) == tuple(range(len(order)))


def _swapped(order: Shape) -> Shape:
    return (*order[:-2], order[-1], order[-2])


def _is_activation(value: Value) -> bool:
    """Products with weights are left to the rules for layers."""
    is_real = value.dtype is DType.FLOAT32 or quant_params(value)
    return bool(is_real and value.rank) and not is_stored(value)


def _mean_alike(first: Value, second: Value) -> bool:
    """Whether the moves between them leave the quantization parameters alone."""
    return not first.is_quantized or first.quantization == second.quantization


def matmul(a: Expr, b: Expr) -> Expr:
    return ops.BATCH_MATMUL(a.where(_is_activation), b.where(_is_activation)).named("product")


def _transposed(x: Expr) -> Expr:
    return ops.TRANSPOSE(x, constant()).where(swaps_matrix_axes)


class TransposedOperand(Pattern):
    """A swap of the matrix axes becomes an option."""

    numbers = Numbers.QUANTIZED

    def pattern(self, a: Expr, b: Expr) -> Expr:
        return matmul(_transposed(a), b) | matmul(a, _transposed(b))

    def replacement(self, op: Patch, product: Node, a: Value, b: Value) -> Value | None:
        left, right = product.inputs
        if left is right or not (_mean_alike(a, left) and _mean_alike(b, right)):
            return None
        adjoint = "adj_y" if a is product.inputs[0] else "adj_x"
        return op.clone(product, [a, b], product.output, **{adjoint: not product.option(adjoint)})


class AdjointIntoTranspose(Pattern):
    """Kernels copy for `adj_x`, so a TRANSPOSE that is there anyway takes that over."""

    def pattern(self, a: Expr, order: Expr, b: Expr) -> Expr:
        return matmul(ops.TRANSPOSE(a, constant(order)).where(lambda v: v.sole_user), b)

    def replacement(
        self, op: Patch, product: Node, a: Value, order: Value, b: Value
    ) -> Value | None:
        if not product.option("adj_x") or b is product.inputs[0]:
            return None
        moved = op.TRANSPOSE(a, _swapped(order.ints or ()))
        return op.clone(product, [moved, b], product.output, adj_x=False)


class TransposedResult(Pattern):
    """transpose(a @ b) is transpose(b) @ transpose(a), also past an added constant mask."""

    def pattern(self, a: Expr, b: Expr, mask: Expr) -> Expr:
        matrix = mask.where(lambda v: v.sole_user and (v.rank or 0) > 1 and v.array is not None)
        return _transposed(matmul(a, b) | ops.ADD(matmul(a, b), matrix))

    def replacement(
        self, op: Patch, product: Node, a: Value, b: Value, mask: Value
    ) -> Value | None:
        adj_x, adj_y = not product.option("adj_y"), not product.option("adj_x")
        size, is_copied_anyway = product.output.size, b.sole_user and b.made_by("TRANSPOSE")
        if adj_x and not is_copied_anyway and (b.size or math.inf) > (size or 0):
            return None
        if a.size and b.size and size and a.size > b.size + size:
            return None  # Kernels pack the right operand, which would cost more than is saved.
        flipped = op.clone(product, [b, a], adj_x=adj_x, adj_y=adj_y)
        return op.ADD(flipped, np.swapaxes(np.asarray(mask.array), -1, -2)) if mask else flipped


class RebatchedOperands(Rule):
    """Exporters flatten the batch dimensions for the product, which takes them as they are."""

    roots = ("BATCH_MATMUL",)
    stage = Stage.RECOGNISE  # Before the layout rules merge these copies with their neighbours.
    numbers = Numbers.QUANTIZED

    def rewrite(self, op: Patch, node: Node) -> None:
        shape = node.output.static_shape
        if shape is None or not all(map(_is_activation, node.inputs)):
            return
        if any((value.static_shape or ())[:-2] != shape[:-2] for value in node.inputs):
            return
        sources = [unbatched(v) if v.sole_user else v for v in node.inputs]
        user = node.output.sole_user
        last = user.output if user and user.op in VIEWS and user.output.size else node.output
        if not all(source.size for source in sources) or node.inputs[0] is node.inputs[1]:
            return
        if not all(map(_mean_alike, (*sources, last), (*node.inputs, node.output))):
            return

        def views_needed(batch: Shape) -> float:
            before = sum(source.shape != _in_batch(source, batch) for source in sources)
            return before + (last.shape != (*batch, *shape[-2:]))

        choices = [source.dims[:-2] for source in sources]
        if user and last is not node.output and only_rebatches(user):
            choices.append(last.dims[:-2])
        best = min([shape[:-2], *(b for b in choices if len(b) + 2 <= MAX_RANK)], key=views_needed)
        if best != shape[:-2]:
            operands = [reshaped(op, each, _in_batch(each, best)) for each in node.inputs]
            op.replace(last, reshaped(op, op.clone(node, operands), last.shape))


def _in_batch(matrices: Value, batch: Shape) -> Shape:
    return (*batch, *matrices.dims[-2:])


class BroadcastBack(Pattern):
    """A product loses its batch of one to a RESHAPE, and the mask's ADD gives it back."""

    roots = ("ADD", "MINIMUM", "MUL", "SUB")

    def pattern(self, scores: Expr, mask: Expr) -> Expr:
        product = scores.where(lambda v: v.made_by("BATCH_MATMUL"), dtype="float32")
        view = _VIEW(product, ...).named("view")
        return ops(*self.roots)(view, mask) | ops.SUB(mask, view)

    def replacement(self, op: Patch, view: Node, scores: Value, mask: Value) -> Value | None:
        shape, dropped = op.root.output.static_shape, view.output
        drops_ones = shape and shape[-(dropped.rank or 1) :] == dropped.shape
        if not drops_ones or scores.shape != shape or mask is dropped:
            return None
        return op.clone(op.root, [scores if v is dropped else v for v in op.root.inputs])


class RebatchedSoftmax(Pattern):
    """What is left between two products once both have their batch dimensions back."""

    numbers = Numbers.QUANTIZED

    def pattern(self, scores: Expr) -> Expr:
        return _VIEW(ops.SOFTMAX(_VIEW(scores.where(_is_activation), ...)).named("softmax"), ...)

    def replacement(self, op: Patch, softmax: Node, scores: Value) -> Value | None:
        shape = op.root.output.static_shape
        if not shape or scores.shape != shape or softmax.output.dims[-1:] != shape[-1:]:
            return None
        result = op.root.output
        is_kept = _mean_alike(scores, softmax.inputs[0]) and _mean_alike(softmax.output, result)
        return op.clone(softmax, [scores]) if is_kept else None


PASSES = [
    Pass(
        "simplify_batch_matmul",
        "Absorb or cancel the TRANSPOSE and RESHAPE operators around a BATCH_MATMUL.",
        *(TransposedOperand, AdjointIntoTranspose, TransposedResult),
        *(RebatchedOperands, RebatchedSoftmax, BroadcastBack),
    )
]
