"""A BATCH_MATMUL that a converter unrolled into one product for each head, rolled back up."""

from __future__ import annotations

import math
from typing import NamedTuple

from circlepass.analysis.slices import read_cut
from circlepass.ir import DType, Node, Value
from circlepass.ops import PRODUCTS, VIEWS
from circlepass.passes.common.views import reshaped
from circlepass.passes.fuse.attention.products import swaps_matrix_axes
from circlepass.rewrite import Patch, Rule, Stage, require


class _Stack(NamedTuple):
    """A value read as matrices of `rows` by `columns`, of which each head takes one."""

    source: Value
    matrices: int
    """This is 1 where all heads share the matrix."""
    rows: int
    columns: int
    is_transposed: bool


class UnrolledHeads(Rule):
    """Merge the products of separate attention heads into one BATCH_MATMUL."""

    name = "fuse_attention_heads"
    roots = ("CONCATENATION", "PACK")
    stage = Stage.PREPARE  # Before the layout rules make the heads differ from each other.

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        shape, count = node.output.static_shape, len(node.inputs)
        if not shape or count < 2 or node.output.dtype is not DType.FLOAT32:
            return None
        stacks = _operands(node.inputs[0], 0, count)
        if stacks is None or all(each.matrices == 1 for each in stacks):
            return None
        is_outermost = math.prod(shape[: node.option("axis") % len(shape)]) == 1
        require(is_outermost, "the heads are joined along an inner axis")
        for index, head in enumerate(node.inputs):
            is_in_turn = _operands(head, index, count) == stacks
            require(is_in_turn, "this head is not the next slice of the same operands", head)
        left, right = stacks
        operands = [reshaped(op, s.source, (s.matrices, s.rows, s.columns)) for s in stacks]
        product = op.BATCH_MATMUL(*operands, adj_x=left.is_transposed, adj_y=right.is_transposed)
        return reshaped(op, product, shape)


def _operands(head: Value, index: int, count: int) -> tuple[_Stack, _Stack] | None:
    """The two stacks whose matrices number `index` have `head` as their product."""
    while view := head.made_by(*VIEWS):
        head = view.inputs[0]
    node = head.made_by(*PRODUCTS)
    if node is None or node.input(2):
        return None
    x, y = node.inputs[:2]
    if not x.size or not y.size or not x.shape or not y.shape:
        return None
    is_layer = node.op == "FULLY_CONNECTED"
    rows, columns = (x.size // y.shape[-1], y.shape[-1]) if is_layer else x.shape[-2:]
    left = _stack(x, rows, columns, bool(node.option("adj_x")), index, count)
    right = _stack(y, y.shape[-2], y.shape[-1], is_layer or node.option("adj_y"), index, count)
    return (left, right) if left and right else None


def _stack(
    matrix: Value, rows: int, columns: int, is_transposed: bool, index: int, count: int
) -> _Stack | None:
    if matrix.size != rows * columns:
        return None
    while (node := matrix.producer) is not None:
        if swaps_matrix_axes(matrix) and matrix.dims[-2:] == (rows, columns):
            rows, columns, is_transposed = columns, rows, not is_transposed
        elif node.op not in VIEWS:
            break
        matrix = node.inputs[0]
    if matrix.dtype is not DType.FLOAT32 or matrix.is_const:
        return None
    cut = read_cut(matrix)
    if cut is None or cut.source.size != count * rows * columns:
        return _Stack(matrix, 1, rows, columns, is_transposed)
    is_contiguous = math.prod(cut.source.dims[: cut.axis]) == 1
    if not is_contiguous or cut.start != index * (cut.stop - cut.start):
        return None
    return _Stack(cut.source, count, rows, columns, is_transposed)
