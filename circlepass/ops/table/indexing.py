"""Operators that look elements up, or put them in place, by index."""

import math
from typing import Any

import numpy as np

from circlepass.ir import DYNAMIC, Array, DType, Node, Shape
from circlepass.ops.entry import Operator, chosen_type, entry
from circlepass.ops.evaluation import expect, result_shape
from circlepass.ops.indexing_map import IndexingMap
from circlepass.ops.partial import Partial, Tracer, sizes_in
from circlepass.ops.shapes import dims, normal_axis, unknown
from circlepass.ops.table.conversions import SameShape
from circlepass.ops.table.making import Shaped
from circlepass.ops.table.movement import Movement


def _expect_within(indices: Array, sizes: int | Shape) -> None:
    expect(((indices >= 0) & (indices < np.array(sizes))).all())


def _along(place: int, start: int, stop: int) -> IndexingMap:
    return [{place: axis} for axis in range(start, stop)]


@entry("GATHER", copies_sizes=True)
class Gather(Movement):
    versions = """8@2.23 float8; 7@2.15 int4; 6@2.13 1:int16; 5@2.5 batch_dims; 4@2.4 int16;
    3@1.15 bool; 2@1.14 int8; 1@1.6"""

    def shape(self, node: Node) -> Shape:
        table, indices = map(dims, node.inputs)
        axis = normal_axis(node.option("axis"), len(table))
        return (*table[:axis], *indices[node.option("batch_dims") :], *table[axis + 1 :])

    def evaluate(self, node: Node, table: Array, indices: Array) -> Any:
        axis, batch = node.option("axis") % table.ndim, node.option("batch_dims")
        batch += indices.ndim if batch < 0 else 0
        _expect_within(indices, table.shape[axis])
        if not batch:
            return np.take(table, indices, axis)
        expect(0 < batch <= axis and table.shape[:batch] == indices.shape[:batch])
        rows = table.reshape(-1, math.prod(table.shape[batch:axis]), *table.shape[axis:])
        chosen = indices.reshape(len(rows), 1, -1, *[1] * (rows.ndim - 3))
        return np.take_along_axis(rows, chosen, 2).reshape(result_shape(node))

    def indexing(self, node: Node) -> IndexingMap | None:
        table, indices = (len(dims(each)) for each in node.inputs)
        axis = normal_axis(node.option("axis"), table)
        if node.option("batch_dims"):
            return None
        return [*_along(0, 0, axis), *_along(1, 0, indices), *_along(0, axis + 1, table)]

    def trace(self, tracer: Tracer, node: Node) -> Partial | None:
        sizes = tracer.elements(node.inputs[0]) if node.inputs[0].rank == 1 else None
        indices = tracer.known(node.inputs[1])
        if sizes is None or indices is None or not all(0 <= n < len(sizes) for n in indices):
            return None
        return tuple(sizes[index] for index in indices)


@entry("GATHER_ND", "6@2.23 float8; 5@2.16 bool; 4@2.13 1:int16; 3@2.5 int16; 2@2.3 string; 1@1.14")
class GatherNd(Movement):
    def shape(self, node: Node) -> Shape:
        table, indices = map(dims, node.inputs)
        return unknown(None) if indices[-1] == DYNAMIC else (*indices[:-1], *table[indices[-1] :])

    def evaluate(self, _: Node, table: Array, indices: Array) -> Any:
        _expect_within(indices, table.shape[: indices.shape[-1]])
        return table[tuple(np.moveaxis(indices, -1, 0))]

    def indexing(self, node: Node) -> IndexingMap | None:
        table, (*places, depth) = map(dims, node.inputs)
        if depth == DYNAMIC:
            return None
        return [*_along(1, 0, len(places)), *_along(0, depth, len(table))]


@entry("EMBEDDING_LOOKUP", "5@2.21 1:int2; 4@2.18 1:int4|per_channel; 1@1.13; 2@1.14; 3@1.14")
class EmbeddingLookup(Operator):
    def dtype(self, node: Node) -> DType:
        return (node.outputs or node.inputs[1:])[0].dtype

    def shape(self, node: Node) -> Shape:
        indices, table = map(dims, node.inputs)
        return (*indices, *table[1:])

    def evaluate(self, _: Node, indices: Array, table: Array) -> Any:
        _expect_within(indices, len(table))
        return table[indices]

    def indexing(self, node: Node) -> IndexingMap:
        indices, table = (len(dims(each)) for each in node.inputs)
        return [*_along(0, 0, indices), *_along(1, 1, table)]


@entry("ONE_HOT", "1@1.11", typed_like=2)
class OneHot(Operator):
    def shape(self, node: Node) -> Shape:
        shape = dims(node.inputs[0])
        axis = normal_axis(node.option("axis"), len(shape) + 1)
        return (*shape[:axis], *sizes_in(node.inputs[1]), *shape[axis:])

    def evaluate(self, node: Node, indices: Array, depth: Array, on: Array, off: Array) -> Array:
        hot = indices[..., None] == np.arange(depth.item())
        return np.moveaxis(np.where(hot, on.reshape(()), off.reshape(())), -1, node.option("axis"))


@entry("SPARSE_TO_DENSE", shape_input=1, typed_like=2)
class SparseToDense(Shaped):
    versions = "3@1.15 2:int8|2:uint8; 2@1.14 2:int64; 1@1.9"

    def evaluate(self, node: Node, indices: Array, _: Array, values: Array, filler: Array) -> Array:
        dense = np.full(result_shape(node), filler.reshape(()))
        if indices.size:
            places = indices if indices.ndim == 2 else indices.reshape(-1, 1)
            flat = np.ravel_multi_index(tuple(places.T), dense.shape)
            expect(np.unique(flat).size == flat.size)
            dense.reshape(-1)[flat] = values
        return dense


@entry("WHERE", "2@2.8 !bool; 1@1.14", result_type=DType.INT64)
class Where(Operator):
    def shape(self, node: Node) -> Shape:
        return DYNAMIC, len(dims(node.inputs[0]))


@entry("UNIQUE", "1@1.14")
class Unique(Operator):
    def dtype(self, node: Node) -> list[DType]:
        return [node.inputs[0].dtype, chosen_type(node, "idx_out_type", DType.INT32, result=1)]

    def shape(self, node: Node) -> list[Shape]:
        return [(DYNAMIC,), dims(node.inputs[0])]


@entry("MATRIX_DIAG", "1@1.14")
class MatrixDiagonal(Operator):
    def shape(self, node: Node) -> Shape:
        shape = dims(node.inputs[0])
        return (*shape, shape[-1])


@entry("SCATTER_ND", "1@2.1", shape_input=2, typed_like=1)
class Scatter(Shaped):
    def evaluate(self, node: Node, indices: Array, updates: Array, _: Array) -> Array:
        result = np.zeros(result_shape(node), updates.dtype)
        outer = result.shape[: indices.shape[-1]]
        places = np.ravel_multi_index(tuple(indices.reshape(-1, len(outer)).T), outer)
        expect(np.unique(places).size == places.size)
        result.reshape(math.prod(outer), -1)[places] += updates.reshape(places.size, -1)
        return result


SameShape("MATRIX_SET_DIAG", "1@1.14")
SameShape(
    "DYNAMIC_UPDATE_SLICE",
    "6@2.22 bfloat16; 5@2.21 int4; 4@2.20 int16; 3@2.19 float16; 2@2.17 2:int64; 1@2.9",
)
