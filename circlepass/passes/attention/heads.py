"""A BATCH_MATMUL that a converter unrolled into one product for each head, rolled back up."""

from __future__ import annotations

import math
from dataclasses import dataclass

from circlepass.analysis.attention import PRODUCTS
from circlepass.analysis.slices import read_cut
from circlepass.ir import DType, Node, Value
from circlepass.ops import VIEWS
from circlepass.passes.attention.products import reshaped, swaps_matrix_axes
from circlepass.rewrite import Pass, Patch, Rule, Stage


@dataclass(frozen=True)
class _Stack:
    """A value read as matrices of `rows` by `columns`, of which each head takes one."""

    source: Value
    rows: int
    columns: int
    is_transposed: bool


class UnrolledHeads(Rule):
    roots = ("CONCATENATION", "PACK")
    stage = Stage.PREPARE  # Before the layout rules make the heads differ from each other.

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        shape, count = node.output.static_shape, len(node.inputs)
        if not shape or count < 2 or node.output.dtype is not DType.FLOAT32:
            return None
        if math.prod(shape[: node.option("axis") % len(shape)]) != 1:
            return None
        first = _operands(node.inputs[0], 0, count)
        if first is None or any(
            _operands(head, index, count) != first for index, head in enumerate(node.inputs)
        ):
            return None
        left, right = first
        if left.source.size == left.rows * left.columns and right.source.size == (
            right.rows * right.columns
        ):
            return None
        stacks = [reshaped(op, s.source, _stacked_shape(s)) for s in first]
        product = op.BATCH_MATMUL(*stacks, adj_x=left.is_transposed, adj_y=right.is_transposed)
        return reshaped(op, product, shape)


def _stacked_shape(stack: _Stack) -> tuple[int, int, int]:
    return (stack.source.size or 0) // (stack.rows * stack.columns), stack.rows, stack.columns


def _operands(head: Value, index: int, count: int) -> tuple[_Stack, _Stack] | None:
    """The two stacks whose matrices number `index` have `head` as their product."""
    while view := head.made_by(*VIEWS):
        head = view.inputs[0]
    node = head.made_by(*PRODUCTS)
    if node is None or node.input(2) or node.activation:
        return None
    x, y = node.inputs[:2]
    if not x.size or not y.size or not x.shape or not y.shape:
        return None
    if node.op == "FULLY_CONNECTED":
        left = _stack(x, x.size // y.shape[-1], y.shape[-1], False, index, count)
        right = _stack(y, y.shape[-2], y.shape[-1], True, index, count)
    else:
        left = _stack(x, x.shape[-2], x.shape[-1], bool(node.option("adj_x")), index, count)
        right = _stack(y, y.shape[-2], y.shape[-1], bool(node.option("adj_y")), index, count)
    return (left, right) if left and right else None


def _stack(
    matrix: Value, rows: int, columns: int, is_transposed: bool, index: int, count: int
) -> _Stack | None:
    if matrix.size != rows * columns:
        return None
    while (node := matrix.producer) is not None:
        if swaps_matrix_axes(node) and (matrix.shape or ())[-2:] == (rows, columns):
            rows, columns, is_transposed = columns, rows, not is_transposed
        elif node.op not in VIEWS:
            break
        matrix = node.inputs[0]
    if matrix.dtype is not DType.FLOAT32 or matrix.is_const:
        return None
    cut = read_cut(matrix)
    if cut is None or cut.source.size != count * rows * columns:
        return _Stack(matrix, rows, columns, is_transposed)  # All heads may share one matrix.
    is_contiguous = math.prod((cut.source.shape or ())[: cut.axis]) == 1
    if not is_contiguous or cut.start != index * (cut.stop - cut.start):
        return None
    return _Stack(cut.source, rows, columns, is_transposed)


PASSES = [
    Pass(
        "fuse_attention_heads",
        "Roll products that were unrolled head by head back into one BATCH_MATMUL.",
        UnrolledHeads,
    )
]
