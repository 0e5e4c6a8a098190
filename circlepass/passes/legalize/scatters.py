"""Scatters of fixed size, as a choice for each pair of an update and a row, and a reduction."""

from __future__ import annotations

import numpy as np

from circlepass.ir import DType, Node, Value
from circlepass.ir.constants import reads_only_constants
from circlepass.ops import product
from circlepass.passes.common.low_rank import viewed
from circlepass.passes.common.scatters import flat_places, hits
from circlepass.rewrite import Numbers, Patch, Rule, Stage, require

_MOST_ELEMENTS = 1 << 22
_REDUCTIONS = {
    "SCATTER_ND": "SUM",
    "UNSORTED_SEGMENT_MAX": "REDUCE_MAX",
    "UNSORTED_SEGMENT_MIN": "REDUCE_MIN",
    "UNSORTED_SEGMENT_PROD": "REDUCE_PROD",
    "UNSORTED_SEGMENT_SUM": "SUM",
}


class DenseScatter(Rule):
    """Lower SCATTER_ND and the UNSORTED_SEGMENT operators to EQUAL, SELECT_V2 and a reduction."""

    name = "decompose_scatter"
    roots = _REDUCTIONS.keys()
    stage = Stage.LEGALIZE
    numbers = Numbers.EXACT

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        is_segmented, result = node.op != "SCATTER_ND", node.output
        indices, updates = node.inputs[1::-1] if is_segmented else node.inputs[:2]
        if reads_only_constants(node) or result.dtype not in (DType.FLOAT32, DType.INT32):
            return None
        for value in (indices, updates, result):
            require(value.size, "the shape is dynamic or empty", value)
        require(indices.dtype is DType.INT32 and indices.rank, "the indices are unusual", indices)
        depth = 1 if is_segmented else indices.dims[-1]
        places = flat_places(op, indices, result.dims[:depth])
        count, rows = places.dims[0], product(result.dims[:depth])
        width = product(result.dims[depth:])
        is_small = count * rows * width <= _MOST_ELEMENTS
        require(is_small, f"it would take a tensor of more than {_MOST_ELEMENTS:,} elements")
        news = op.TILE(viewed(op, updates, (1, count, 1, width)), [1, 1, rows, 1])
        kind = _REDUCTIONS[node.op]
        chosen = op.SELECT_V2(hits(op, places, rows), news, _neutral(op, kind, result.dtype))
        op.stop_at(*node.inputs)
        return op.RESHAPE(op.call(kind, chosen, [1], keep_dims=True), result.dims)


def _neutral(op: Patch, reduction: str, dtype: DType) -> Value:
    """What the kernel gives a row that no index names."""
    limits = np.finfo(np.float32) if dtype.is_float else np.iinfo(np.int32)
    numbers = {"REDUCE_MAX": limits.min, "REDUCE_MIN": limits.max, "REDUCE_PROD": 1, "SUM": 0}
    return op.constant(numbers[reduction], dtype)
