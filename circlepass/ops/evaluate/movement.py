"""Kernels that copy or choose elements and compute nothing. They take arrays of any type."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from circlepass.ir.dtypes import Array, Shape
from circlepass.ir.node import Node
from circlepass.ops.evaluate.kernels import expect, kernel
from circlepass.ops.kinds import VIEWS


def _result_shape(node: Node) -> Shape:
    return node.output.shape or ()


def _expect_within(indices: Array, sizes: int | Shape) -> None:
    expect(((indices >= 0) & (indices < np.array(sizes))).all())


@kernel(*VIEWS)
def _view(node: Node, x: Array, *_: Array) -> Array:
    return x.reshape(_result_shape(node))


@kernel("TRANSPOSE")
def _transpose(_: Node, x: Array, permutation: Array) -> Array:
    return x.transpose(permutation.tolist())


@kernel("CONCATENATION")
def _concatenate(node: Node, *parts: Array) -> Array:
    expect(not node.activation)
    return np.concatenate([np.atleast_1d(part) for part in parts], node.option("axis"))


@kernel("PACK")
def _pack(node: Node, *parts: Array) -> Array:
    return np.stack(parts, node.option("axis"))


@kernel("UNPACK")
def _unpack(node: Node, x: Array) -> list[Array]:
    return list(np.moveaxis(x, node.option("axis"), 0))


@kernel("SPLIT")
def _split(node: Node, axis: Array, x: Array) -> list[Array]:
    return np.split(x, len(node.outputs), axis.item())


@kernel("SPLIT_V")
def _split_v(node: Node, x: Array, _: Array, axis: Array) -> list[Array]:
    ends = np.cumsum([(value.shape or ())[axis.item()] for value in node.outputs])
    return np.split(x, ends[:-1], axis.item())


@kernel("SLICE")
def _slice(_: Node, x: Array, begins: Array, sizes: Array) -> Any:
    expect((begins >= 0).all() and (sizes >= -1).all())
    cuts = zip(begins.tolist(), sizes.tolist(), strict=True)
    return x[tuple(slice(begin, None if size < 0 else begin + size) for begin, size in cuts)]


@kernel("STRIDED_SLICE")
def _strided_slice(node: Node, x: Array, *bounds: Array) -> Any:
    expect(not node.option("offset"))
    cuts: list[Any] = []
    for place, (begin, end, stride) in enumerate(zip(*(b.tolist() for b in bounds), strict=True)):
        ellipsis, new_axis, shrinks, from_start, to_end = (
            node.option(f"{mask}_mask") >> place & 1
            for mask in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        )
        if ellipsis or new_axis:
            cuts.append(... if ellipsis else None)
        elif shrinks:
            expect(stride > 0)
            cuts.append(0 if from_start else begin)
        else:
            cuts.append(slice(None if from_start else begin, None if to_end else end, stride))
    # LiteRT lets an ellipsis take at least one axis, and TensorFlow lets it take none.
    expect(... not in cuts or len(cuts) - cuts.count(None) <= x.ndim)
    return x[tuple(cuts)]


@kernel("GATHER")
def _gather(node: Node, table: Array, indices: Array) -> Any:
    axis, batch = node.option("axis") % table.ndim, node.option("batch_dims")
    batch += indices.ndim if batch < 0 else 0
    _expect_within(indices, table.shape[axis])
    if not batch:
        return np.take(table, indices, axis)
    expect(0 < batch <= axis and table.shape[:batch] == indices.shape[:batch])
    rows = table.reshape(-1, math.prod(table.shape[batch:axis]), *table.shape[axis:])
    chosen = indices.reshape(len(rows), 1, -1, *[1] * (rows.ndim - 3))
    return np.take_along_axis(rows, chosen, 2).reshape(_result_shape(node))


@kernel("EMBEDDING_LOOKUP")
def _look_up(_: Node, indices: Array, table: Array) -> Any:
    _expect_within(indices, len(table))
    return table[indices]


@kernel("GATHER_ND")
def _gather_nd(_: Node, table: Array, indices: Array) -> Any:
    _expect_within(indices, table.shape[: indices.shape[-1]])
    return table[tuple(np.moveaxis(indices, -1, 0))]


@kernel("REVERSE_V2")
def _reverse(_: Node, x: Array, axes: Array) -> Array:
    return np.flip(x, tuple(axes.reshape(-1).tolist()))


@kernel("PAD", "PADV2")
def _pad(_: Node, x: Array, widths: Array, filler: Array | None = None) -> Array:
    return np.pad(x, widths, constant_values=0 if filler is None else filler.reshape(()))


@kernel("MIRROR_PAD")
def _mirror_pad(node: Node, x: Array, widths: Array) -> Array:
    repeats_edge = bool(node.option("mode"))
    expect((widths.max(1) < np.add(x.shape, repeats_edge)).all())
    return np.pad(x, widths, "symmetric" if repeats_edge else "reflect")


@kernel("TILE")
def _tile(_: Node, x: Array, counts: Array) -> Array:
    return np.tile(x, counts.tolist())


@kernel("BROADCAST_TO")
def _broadcast_to(node: Node, x: Array, _: Array) -> Array:
    return np.broadcast_to(x, _result_shape(node))


@kernel("FILL")
def _fill(node: Node, _: Array, filler: Array) -> Array:
    return np.broadcast_to(filler, _result_shape(node))


@kernel("ZEROS_LIKE")
def _zeros_like(_: Node, x: Array) -> Array:
    return np.zeros_like(x)


@kernel("SELECT", "SELECT_V2")
def _select(node: Node, condition: Array, first: Array, second: Array) -> Array:
    if node.op == "SELECT" and condition.ndim == 1:  # It then chooses whole rows.
        condition = condition.reshape(-1, *[1] * (first.ndim - 1))
    return np.where(condition, first, second)


@kernel("ONE_HOT")
def _one_hot(node: Node, indices: Array, depth: Array, on: Array, off: Array) -> Array:
    hot = indices[..., None] == np.arange(depth.item())
    return np.moveaxis(np.where(hot, on.reshape(()), off.reshape(())), -1, node.option("axis"))


@kernel("SPARSE_TO_DENSE")
def _scatter(node: Node, indices: Array, _: Array, values: Array, filler: Array) -> Array:
    dense = np.full(_result_shape(node), filler.reshape(()))
    if indices.size:
        places = indices if indices.ndim == 2 else indices.reshape(-1, 1)
        flat = np.ravel_multi_index(tuple(places.T), dense.shape)
        expect(np.unique(flat).size == flat.size)
        dense.reshape(-1)[flat] = values
    return dense
