"""Flex operators that move elements, and have no builtin that takes the same operands."""

from __future__ import annotations

from collections.abc import Sequence

from circlepass.ir import Value
from circlepass.passes.convert.flex.forms import STORED
from circlepass.passes.convert.flex.sizes import (
    apart,
    cast,
    listed,
    one_integer,
    reshaped,
    shape_of,
    sizes_of,
)
from circlepass.rewrite import Patch, require

_TRANSPOSE_RANK = 5
"""Every runtime takes a TRANSPOSE up to this rank."""


def copies(op: Patch, *operands: Value) -> list[Value]:
    """A graph output needs an operator of its own. The cleanup removes any other CAST."""
    require(all(each.dtype in STORED for each in operands), "no builtin copies this type")
    return [
        new if new.shape == old.shape and not old.is_visible else cast(op, new, new.dtype)
        for old, new in zip(op.root.outputs, operands, strict=False)
    ]


def convert(op: Patch, x: Value, *, Truncate: bool = False) -> Value:
    dtype = op.root.output.dtype
    require(not Truncate, "CAST rounds, and does not truncate")
    require(dtype in STORED, f"CAST does not give plain {dtype.name.lower()}")
    return cast(op, x, dtype)


def concatenate(op: Patch, first: Value, *others: Value) -> Value:
    *parts, axis = first, *others
    return op.CONCATENATION(*parts, axis=one_integer(axis, "axis"))


def pack(op: Patch, *parts: Value, axis: int = 0) -> Value:
    return op.PACK(*parts, values_count=len(parts), axis=axis)


def gather(
    op: Patch, x: Value, indices: Value, axis: Value | None = None, *, batch_dims: int = 0
) -> Value:
    along = 0 if axis is None else one_integer(axis, "axis")
    batch_dims += len(shape_of(indices)) if batch_dims < 0 else 0
    return op.GATHER(x, indices, axis=along or batch_dims, batch_dims=batch_dims)


def reverse(op: Patch, x: Value, axes: Value) -> Value:
    """The builtin takes several axes only if they are neighbours."""
    require(axes.ints is not None, "the axes are not constant", axes)
    for axis in axes.ints or ():
        x = op.REVERSE_V2(x, [axis])
    return x if axes.ints else cast(op, x, x.dtype)


def mirror_pad(op: Patch, x: Value, widths: Value, *, mode: bytes = b"") -> Value:
    require(mode in (b"REFLECT", b"SYMMETRIC"), "the mode is neither REFLECT nor SYMMETRIC")
    return op.MIRROR_PAD(x, widths, mode=int(mode == b"SYMMETRIC"))


def strided_slice(
    op: Patch,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    """Slice with one entry for each axis. Kernels lack the ellipsis and new axes, or crash."""
    count = require(begin.size, "the number of entries is not known", begin)
    ellipses = [n for n in range(count) if ellipsis_mask >> n & 1] or [count]
    new = [n for n in range(count) if new_axis_mask >> n & 1 and n not in ellipses]
    spanned = len(shape_of(x)) - count + len(new) + (ellipses[0] < count)
    require(len(ellipses) == 1 and spanned >= 0, "the entries do not fit the rank", x)
    # `count` stands for an axis that is taken whole.
    entries = [*range(ellipses[0]), *[count] * spanned, *range(ellipses[0] + 1, count)]
    sliced = [n for n in entries if n not in new]

    def spread(vector: Value, whole: int) -> Value:
        if vector.ints is not None and len(vector.ints) == count:
            return op.constant([(*vector.ints, whole)[n] for n in sliced])
        is_plain = sliced == [*range(count)]
        return vector if is_plain else op.GATHER(op.CONCATENATION(vector, [whole]), sliced)

    def mask(given: int, whole: bool) -> int:
        bits = (whole if n == count else given >> n & 1 for n in sliced)
        return sum(bit << axis for axis, bit in enumerate(bits))

    if sliced:
        x = op.STRIDED_SLICE(
            x,
            *(spread(begin, 0), spread(end, 0), spread(strides, 1)),
            begin_mask=mask(begin_mask & ~shrink_axis_mask, True),
            end_mask=mask(end_mask & ~shrink_axis_mask, True),
            shrink_axis_mask=mask(shrink_axis_mask, False),
        )
    kept = [n for n in entries if n == count or n in new or not shrink_axis_mask >> n & 1]
    for axis in (axis for axis, n in enumerate(kept) if n in new):
        x = op.EXPAND_DIMS(x, axis)
    return x


def roll(op: Patch, x: Value, shifts: Value, axes: Value) -> Value:
    amounts, places, rank = shifts.ints or (), axes.ints or (), len(shape_of(x))
    require(len(amounts) == len(places) > 0, "the shifts or the axes are not constant")
    require(all(-rank <= axis < rank for axis in places), "an axis is out of range")
    for shift, axis in zip(amounts, (each % rank for each in places), strict=True):
        size = sizes_of(op, x)[axis]
        require(size != 0, "the axis is empty", x)
        cut = -shift % size if isinstance(size, int) else op.FLOOR_MOD(-shift, size)
        at, ones = listed(op, [cut if n == axis else 0 for n in range(rank)]), [1] * rank
        every, others = (1 << rank) - 1, (1 << rank) - 1 - (1 << axis)
        tail = op.STRIDED_SLICE(x, at, at, ones, begin_mask=others, end_mask=every)
        head = op.STRIDED_SLICE(x, at, at, ones, begin_mask=every, end_mask=others)
        x = tail if cut == 0 else op.CONCATENATION(tail, head, axis=axis)
    return x


def transpose(op: Patch, x: Value, permutation: Value) -> Value:
    order = permutation.ints
    if order is None:
        rank = x.rank or permutation.size
        require(rank is not None and rank <= 6, "the order is not constant, and the rank is high")
        return op.TRANSPOSE(x, permutation)
    order = tuple(axis + len(order) if axis < 0 else axis for axis in order)
    is_whole = sorted(order) == [*range(len(order))] and x.rank in (None, len(order))
    require(is_whole, "the order is no permutation of the axes")
    return transposed(op, x, order)


def transposed(op: Patch, x: Value, order: Sequence[int]) -> Value:
    """Transpose at any rank. Axes that move together count as one, and the rest move in turns."""
    if len(order) <= _TRANSPOSE_RANK:
        return op.TRANSPOSE(x, order)
    sizes = sizes_of(op, x)
    wanted = [axis for axis in order if sizes[axis] != 1]
    current = sorted(wanted)
    while current != wanted:
        blocks = _runs(current, wanted)
        moves = sorted(range(len(blocks)), key=lambda n: wanted.index(blocks[n][0]))
        if len(blocks) > _TRANSPOSE_RANK:
            place = next(n for n, block in enumerate(moves) if block != n)
            parts = blocks[:place], blocks[place : moves[place]], [blocks[moves[place]]]
            blocks = [[a for b in part for a in b] for part in (*parts, blocks[moves[place] + 1 :])]
            moves = [0, 2, 1, 3]
        x = op.TRANSPOSE(reshaped(op, x, *([sizes[a] for a in each] for each in blocks)), moves)
        current = [axis for block in moves for axis in blocks[block]]
    return reshaped(op, x, *apart([sizes[axis] for axis in order]))


def _runs(current: list[int], wanted: list[int]) -> list[list[int]]:
    """`current`, cut wherever two neighbours are to part."""
    runs: list[list[int]] = []
    for axis in current:
        if runs and wanted.index(axis) == wanted.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs
