"""Builds moves and broadcasts of any rank from operators of rank 4.

Axes that move together become one, and what still does not fit is done in several steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import combinations, pairwise, permutations
from typing import TypeAlias

import numpy as np

from circlepass.analysis.axes import AxisList, Layout, extent, flat, permuted
from circlepass.analysis.failure import require
from circlepass.ir import DYNAMIC, DType, Shape, Value
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import padded
from circlepass.passes.common.views import reshaped
from circlepass.rewrite.patch import Patch

RANK = 4

RankFourStep: TypeAlias = Callable[[Value, Mapping[int, int]], Value]
"""A step takes a value of rank 4, and for each dimension to work on, the axis that it was."""


def viewed(op: Patch, value: Value, shape: Shape) -> Value:
    """`value` in `shape`. A constant stays one, and keeps its bytes."""
    if value.shape == shape:
        return value
    scheme = value.quantization
    require(not scheme or scheme.per_tensor, "its scales follow an axis", value)
    stored = value.storage or value
    if stored.buffer is None or stored.sparsity:
        return reshaped(op, value, shape)
    copy = Value(stored.dtype, shape, quantization=stored.quantization, buffer=stored.buffer)
    return copy if stored is value else op.DEQUANTIZE(copy)


def grouped(kinds: Sequence[Hashable], rank: int = RANK) -> Layout:
    """The axes in `rank` groups, or in as few more as can be. Neighbours of one kind may share a
    group, and an axis of kind None needs none. The first group stays empty if it can, since GPUs
    treat a batch apart."""
    if len(kinds) <= rank:
        return ((),) * (rank - len(kinds)) + tuple((axis,) for axis in range(len(kinds)))
    groups: list[AxisList] = [(axis,) for axis, kind in enumerate(kinds) if kind is not None]
    place = 1
    while len(groups) >= rank and place < len(groups):
        if kinds[groups[place - 1][0]] == kinds[groups[place][0]]:
            groups[place - 1] += groups.pop(place)
        else:
            place += 1
    return ((),) * (rank - len(groups)) + tuple(groups)


def sizes(groups: Layout, shape: Shape) -> Shape:
    return tuple(extent(group, shape) for group in groups)


def along(
    op: Patch, x: Value, shape: Shape, lengths: Mapping[int, int], step: RankFourStep
) -> Value:
    """Work along some axes of `x`, taken as of `shape`, which then have these `lengths`.

    The result has the elements in their order, in whatever shape the last step left.
    """
    pending = sorted(lengths)
    while pending:
        for count in range(len(pending), 0, -1):
            now = pending[:count]
            kinds = [a if a in now else None if n == 1 else "" for a, n in enumerate(shape)]
            if len(groups := grouped(kinds)) == RANK:
                break
        places = {place: g[0] for place, g in enumerate(groups) if g and g[0] in now}
        x = step(viewed(op, x, sizes(groups, shape)), places)
        shape = tuple(lengths[axis] if axis in now else size for axis, size in enumerate(shape))
        pending = pending[count:]
    return x


def tiled(op: Patch, x: Value, shape: Shape, counts: Sequence[int]) -> Value:
    """`x`, taken as of `shape`, repeated along each axis. For its shape, see `along`."""
    size = (x.size or 0) * math.prod(counts) * (x.dtype.bits or 0) // 8
    require(not x.is_const or size <= MAX_FOLDED_BYTES, "the constant would be too large", x)
    lengths = {axis: n * shape[axis] for axis, n in enumerate(counts) if n != 1}
    require(min(lengths.values(), default=1) > 0, "the number of copies is not fixed", x)

    def step(part: Value, axes: Mapping[int, int]) -> Value:
        multiples = [counts[axes[place]] if place in axes else 1 for place in range(RANK)]
        if part.is_const:
            return op.constant(np.tile(np.asarray(part.const), multiples))
        if part.dtype is not DType.BOOL:
            return op.TILE(part, multiples)
        return op.GREATER(op.TILE(cast(op, part, DType.FLOAT32), multiples), 0)

    return along(op, x, shape, lengths, step)


def expanded(op: Patch, x: Value, shape: Shape, wanted: Shape) -> Value:
    """`x`, taken as of `shape`, broadcast to `wanted`. For its shape, see `along`."""
    return tiled(op, x, shape, [1 if a == b else b for a, b in zip(shape, wanted, strict=True)])


def cast(op: Patch, x: Value, dtype: DType) -> Value:
    if x.dtype is dtype:
        return x
    return op.CAST(x, like=Value(dtype, x.shape), in_data_type=x.dtype, out_data_type=dtype)


def aligned(
    op: Patch, operands: Sequence[Value], whole: Shape, tail: int = 0, full: Sequence[int] = ()
) -> list[Value]:
    """Operands that broadcast to `whole`, at rank 4. Their last `tail` axes are their own, and
    not in `whole`. Those in the places `full` are broadcast beforehand."""
    rank, values = len(whole), list(operands)
    shapes = [padded(each.shape, rank + tail) for each in values]

    def expand(place: int, axes: Sequence[int]) -> None:
        wanted = tuple(whole[a] if a in axes else n for a, n in enumerate(shapes[place]))
        values[place], shapes[place] = expanded(op, values[place], shapes[place], wanted), wanted

    def kind(axis: int) -> Hashable:
        spans = tuple(shape[axis] != 1 for shape in shapes)
        # A dynamic size may be a 1 that is broadcast.
        return axis if whole[axis] == DYNAMIC else spans if any(spans) else None

    for place in full:
        expand(place, range(rank))
    for axis in range(rank + 1):
        if len(groups := grouped([*map(kind, range(rank))], RANK - tail)) + tail == RANK:
            break
        require(axis < rank, "too many axes are dynamic")
        for place in range(len(values)):
            if values[place].size != 1:
                expand(place, [axis])
    return [
        value
        if value.shape == () and value.is_const
        else viewed(op, value, sizes(groups, shape) + shape[rank:])
        for value, shape in zip(values, shapes, strict=True)
    ]


def transposed(op: Patch, x: Value, shape: Shape, axes: AxisList) -> Value:
    """`x`, taken as of `shape`, with its axes in that order. For its shape, see `along`."""
    goal = [axis for axis in axes if shape[axis] != 1]
    order = tuple(sorted(goal))

    def breaks(step: tuple[Layout, AxisList]) -> int:
        places = [goal.index(axis) for axis in flat(permuted(*step))]
        return sum(b != a + 1 for a, b in pairwise([-1, *places, len(goal)]))

    while list(order) != goal:
        groups, moves = min(_steps(order), key=breaks)
        spare = RANK - len(groups)
        source = viewed(op, x, padded(sizes(groups, shape)))
        x = op.TRANSPOSE(source, [*range(spare), *(spare + place for place in moves)])
        order = flat(permuted(groups, moves))
    return x


def _steps(order: AxisList) -> Iterator[tuple[Layout, AxisList]]:
    """Each way to cut `order` into at most 4 runs, with each permutation of those."""
    for count in range(1, RANK):
        for cuts in combinations(range(1, len(order)), count):
            groups = tuple(order[a:b] for a, b in pairwise([0, *cuts, len(order)]))
            yield from ((groups, moves) for moves in permutations(range(count + 1)))


def sliced(op: Patch, x: Value, shape: Shape, cuts: Mapping[int, range]) -> Value:
    """These elements along some axes of `x`, taken as of `shape`. For its shape, see `along`."""
    cuts = {axis: cut for axis, cut in cuts.items() if cut != range(shape[axis])}

    def step(part: Value, axes: Mapping[int, int]) -> Value:
        chosen = {place: cuts[axis] for place, axis in axes.items()}
        if backwards := [place for place, cut in chosen.items() if cut.step < 0]:
            forwards = {place: cut[::-1] if cut.step < 0 else cut for place, cut in chosen.items()}
            part = _cut(op, part, forwards)
            for place in backwards:
                part = op.REVERSE_V2(part, [place])
            return part
        return _cut(op, part, chosen)

    return along(op, x, shape, {axis: len(cut) for axis, cut in cuts.items()}, step)


def _cut(op: Patch, x: Value, chosen: Mapping[int, range]) -> Value:
    shape = padded(x.shape)
    if all(cut == range(shape[place]) for place, cut in chosen.items()):
        return x
    begins = [chosen[place].start if place in chosen else 0 for place in range(RANK)]
    if all(cut.step == 1 for cut in chosen.values()):
        return op.SLICE(x, begins, [len(chosen[p]) if p in chosen else shape[p] for p in range(4)])
    require(DYNAMIC not in shape, "the shape is dynamic", x)
    cuts = [chosen.get(place, range(size)) for place, size in enumerate(shape)]
    return op.STRIDED_SLICE(x, begins, [cut[-1] + 1 for cut in cuts], [cut.step for cut in cuts])
