"""TFLite's sparse tensors: each dimension, in some order, is dense or compressed like CSR rows.

A dimension may be cut into blocks, whose extent then counts as a further dimension.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from circlepass.ir.dtypes import Array, Shape

_COMPRESSED = 1
"""SPARSE_CSR among the schema's dimension types."""


@dataclass(frozen=True)
class Tiling:
    """How a tensor is cut into blocks and walked. Raises ValueError if the parts do not fit."""

    shape: Shape
    order: Shape
    """The tensor's dimensions, then those of a block, from the outermost."""
    block_map: Shape
    block_size: Shape

    def __post_init__(self) -> None:
        rank, blocks = len(self.shape), len(self.block_map)
        if len(self.block_size) != blocks:
            raise ValueError("the block map and the block size differ in length")
        if list(self.block_map) != sorted(set(self.block_map) & set(range(rank))):
            raise ValueError(f"the block map must list dimensions below {rank} in rising order")
        if [*sorted(self.order[:rank]), *sorted(self.order[rank:])] != list(range(rank + blocks)):
            raise ValueError(
                f"the traversal order must list the tensor's {rank} dimensions, "
                f"then the {blocks} of a block"
            )
        for axis, size in zip(self.block_map, self.block_size, strict=True):
            if size < 1 or self.shape[axis] % size:
                raise ValueError(f"blocks of {size} do not divide a size of {self.shape[axis]}")

    def levels(self, dense: Array) -> Array:
        """A view of `dense` with one axis for each level of the traversal."""
        blocks = dict(zip(self.block_map, self.block_size, strict=True))
        sizes: list[int] = []
        outer, inner = [], []
        for axis, size in enumerate(self.shape):
            outer.append(len(sizes))
            sizes.append(size // blocks.get(axis, 1))
            if axis in blocks:
                inner.append(len(sizes))
                sizes.append(blocks[axis])
        return dense.reshape(sizes).transpose([(outer + inner)[each] for each in self.order])


def to_dense(kept: Array, shape: Shape, sparsity: Mapping[str, Any]) -> Array:
    """The tensor whose stored elements are `kept`. Raises ValueError if `sparsity` is damaged."""
    order, levels = tuple(sparsity.get("traversal_order", ())), sparsity.get("dim_metadata", ())
    extents = dict(zip(order, (level.get("dense_size", 0) for level in levels), strict=True))
    block_size = tuple(extents[axis] for axis in sorted(extents) if axis >= len(shape))
    dense = np.zeros(shape, kept.dtype)
    view = Tiling(shape, order, tuple(sparsity.get("block_map", ())), block_size).levels(dense)
    places: Array = np.zeros(1, np.int64)
    for size, level in zip(view.shape, levels, strict=True):
        if level.get("format") != _COMPRESSED:
            places = (places[:, None] * size + np.arange(size)).reshape(-1)
            continue
        segments, indices = _numbers(level, "array_segments"), _numbers(level, "array_indices")
        fits = segments.size == places.size + 1 and (segments[0], segments[-1]) == (0, indices.size)
        fits = fits and indices.size <= places.size * size
        if not fits or ((indices < 0) | (indices >= size)).any():
            raise ValueError("the sparse indices do not fit the tensor")
        places = places.repeat(np.diff(segments)) * size + indices
    view[np.unravel_index(places, view.shape)] = kept[: places.size].reshape(places.shape)
    return dense


def to_sparse(
    dense: Array, tiling: Tiling, compressed: Collection[int]
) -> tuple[Array, dict[str, Any]]:
    """The elements to store, and the table that places them. `compressed` names dimensions."""
    view = tiling.levels(dense)
    rows, levels = view.reshape(1, -1), []
    for depth, (axis, size) in enumerate(zip(tiling.order, view.shape, strict=True)):
        width = math.prod(view.shape[depth + 1 :])
        parts = rows.reshape(len(rows), size, width)
        if axis not in compressed:
            rows = parts.reshape(-1, width)
            levels.append({"dense_size": size})
            continue
        occupied = np.asarray(parts.view(f"u{parts.itemsize}").any(2))  # By bits, to keep -0.0.
        occupied[:1, :1] |= not occupied.any()  # A constant without bytes reads as no constant.
        rows = parts[occupied]
        segments = _vector(np.cumsum([0, *occupied.sum(1)]))
        indices = _vector(occupied.nonzero()[1])
        levels.append({"format": _COMPRESSED, "array_segments": segments, "array_indices": indices})
    table = {"traversal_order": tiling.order, "block_map": tiling.block_map, "dim_metadata": levels}
    return rows.reshape(-1), table


def _numbers(level: Mapping[str, Any], field: str) -> Array:
    _, vector = level.get(field, ("", {}))
    return np.asarray(vector.get("values", ()), np.int64)


def _vector(numbers: Array) -> Any:
    if numbers.max(initial=0) <= np.iinfo(np.uint16).max:
        return "Uint16Vector", {"values": numbers.astype(np.uint16)}
    return "Int32Vector", {"values": tuple(numbers.tolist())}
