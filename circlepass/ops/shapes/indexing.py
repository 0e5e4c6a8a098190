"""Shape rules for operators that make elements, or look them up by index."""

from __future__ import annotations

import math

import numpy as np

from circlepass.ir.dtypes import DYNAMIC, DType, Shape
from circlepass.ir.node import Node
from circlepass.ops.shapes.inference import (
    chosen_type,
    dims,
    normal_axis,
    product,
    shape_rule,
    unknown,
)
from circlepass.ops.shapes.layers import coded_rows
from circlepass.ops.shapes.movement import sizes_in
from circlepass.ops.shapes.partial import partial_ints

_top_k_type = chosen_type("index_type", DType.INT32, result=1)


@shape_rule("RANDOM_STANDARD_NORMAL", "RANDOM_UNIFORM", dtype=lambda _: DType.FLOAT32)
@shape_rule("FILL")
def _fill(node: Node) -> Shape:
    return sizes_in(node.inputs[0])


@shape_rule("SCATTER_ND", dtype=lambda node: node.inputs[1].dtype)
def _scatter_nd(node: Node) -> Shape:
    return sizes_in(node.inputs[2])


@shape_rule("SPARSE_TO_DENSE", dtype=lambda node: node.inputs[2].dtype)
def _sparse_to_dense(node: Node) -> Shape:
    return sizes_in(node.inputs[1])


@shape_rule("RANGE")
def _range(node: Node) -> Shape:
    if node.inputs[0].dtype is DType.FLOAT32:
        return (_float_range(*(value.scalar for value in node.inputs)),)
    (start,), (limit,), (step,) = (partial_ints(value) or (None,) for value in node.inputs)
    if start is None or limit is None or step is None:
        return (DYNAMIC,)
    return (max(0, -((start - limit) // step)),)


def _float_range(start: float | None, limit: float | None, step: float | None) -> int:
    """Rounded as the kernel does it."""
    if start is None or limit is None or step is None:
        return DYNAMIC
    with np.errstate(all="ignore"):
        steps = (np.float32(limit) - np.float32(start)) / np.float32(step)
    return math.ceil(steps) if 0 <= steps < 2**31 else DYNAMIC


@shape_rule("GATHER")
def _gather(node: Node) -> Shape:
    table, indices = map(dims, node.inputs)
    axis = normal_axis(node.option("axis"), len(table))
    return (*table[:axis], *indices[node.option("batch_dims") :], *table[axis + 1 :])


@shape_rule("GATHER_ND")
def _gather_nd(node: Node) -> Shape:
    table, indices = map(dims, node.inputs)
    return unknown(None) if indices[-1] == DYNAMIC else (*indices[:-1], *table[indices[-1] :])


@shape_rule("EMBEDDING_LOOKUP", dtype=lambda node: (node.outputs or node.inputs[1:])[0].dtype)
def _embedding_lookup(node: Node) -> Shape:
    indices, table = map(dims, node.inputs)
    return (*indices, *table[1:])


@shape_rule("ONE_HOT", dtype=lambda node: node.inputs[2].dtype)
def _one_hot(node: Node) -> Shape:
    shape = dims(node.inputs[0])
    axis = normal_axis(node.option("axis"), len(shape) + 1)
    return (*shape[:axis], *sizes_in(node.inputs[1]), *shape[axis:])


@shape_rule("TOPK_V2", dtype=lambda node: [node.inputs[0].dtype, _top_k_type(node)])
def _top_k(node: Node) -> list[Shape]:
    return [(*dims(node.inputs[0])[:-1], *sizes_in(node.inputs[1]))] * 2


@shape_rule("MATRIX_DIAG")
def _matrix_diag(node: Node) -> Shape:
    shape = dims(node.inputs[0])
    return (*shape, shape[-1])


@shape_rule("SEGMENT_SUM")
def _segment_sum(node: Node) -> Shape:
    segments = node.inputs[1].ints
    return (segments[-1] + 1 if segments else DYNAMIC, *dims(node.inputs[0])[1:])


@shape_rule(*(f"UNSORTED_SEGMENT_{kind}" for kind in ("MAX", "MIN", "PROD", "SUM")))
def _unsorted_segments(node: Node) -> Shape:
    data, segments, count = node.inputs
    return (*sizes_in(count), *dims(data)[len(dims(segments)) :])


@shape_rule("BCQ_GATHER")
def _binary_coded_gather(node: Node) -> Shape:
    _, binary, indices, clusters = node.inputs
    table = coded_rows(clusters), node.option("input_hidden_size") or product((32, dims(binary)[1]))
    axis = normal_axis(node.option("axis"), 2)
    return (*table[:axis], *dims(indices), *table[axis + 1 :])
