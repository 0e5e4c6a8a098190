"""Tells the values that are one half of the last dimension of another."""

from __future__ import annotations

from typing import NamedTuple

from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ops import data_position, names

CUTS = names("SLICE SPLIT SPLIT_V STRIDED_SLICE")

_LONGEST = 2**31 - 1


class Half(NamedTuple):
    whole: Value
    is_upper: bool


def half_of(value: Value) -> Half | None:
    node = value.made_by(*CUTS)
    if node is None:
        return None
    whole = node.inputs[data_position(node.op)]
    shape, size = whole.shape, (value.shape or (0,))[-1]
    if not shape or size < 1 or (*shape[:-1], shape[-1] / 2) != value.shape:
        return None
    if node.op in ("SPLIT", "SPLIT_V"):
        return Half(whole, value is node.outputs[1]) if len(node.outputs) == 2 else None
    sizes = tuple(_LONGEST if each == DYNAMIC else each for each in shape)
    cuts = _sliced(node) if node.op == "SLICE" else _strided(node, len(sizes))
    if cuts is None or len(cuts) != len(sizes):
        return None
    *outer, last = (range(length)[cut] for length, cut in zip(sizes, cuts, strict=True))
    if tuple(map(len, outer)) != sizes[:-1] or last.start not in (0, size):
        return None
    return Half(whole, last.start == size)


def _sliced(node: Node) -> list[slice] | None:
    begins, sizes = node.inputs[1].ints, node.inputs[2].ints
    if begins is None or sizes is None:
        return None
    return [slice(b, None if n < 0 else b + n) for b, n in zip(begins, sizes, strict=True)]


def _strided(node: Node, rank: int) -> list[slice] | None:
    bounds: list[Shape] = [value.ints or () for value in node.inputs[1:]]
    if any(map(node.option, ("new_axis_mask", "shrink_axis_mask", "offset"))) or not all(bounds):
        return None
    cuts = []
    for place, (begin, end, stride) in enumerate(zip(*bounds, strict=True)):
        is_rest, from_start, to_end = (
            node.option(f"{mask}_mask") >> place & 1 for mask in ("ellipsis", "begin", "end")
        )
        if is_rest:
            cuts += [slice(None)] * (rank - len(bounds[0]) + 1)
        elif stride == 1:
            cuts.append(slice(None if from_start else begin, None if to_end else end))
        else:
            return None
    return cuts
