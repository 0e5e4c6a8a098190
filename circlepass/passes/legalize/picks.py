"""Operators that pick elements at fixed places, as slices, copies and transposes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from circlepass.analysis.slices import kept_ranges
from circlepass.ir import DYNAMIC, Node, Value
from circlepass.ir.constants import reads_only_constants
from circlepass.ops import product
from circlepass.ops.shapes import with_size
from circlepass.passes.common.low_rank import viewed
from circlepass.passes.common.views import passed_on
from circlepass.rewrite import Numbers, Pass, Patch, require
from circlepass.rewrite.workaround import Workaround

_MOST_PIECES = 64
_COMPUTED = "its indices are computed"


class _Pick(Workaround):
    def places(self, node: Node) -> Mapping[int, Sequence[int]] | None:
        """For some axes of the first input, the elements that the result has, in their order."""
        raise NotImplementedError

    def lower(self, op: Patch, node: Node) -> Value | None:
        x = node.inputs[0]
        if reads_only_constants(node) or not x.shape or node.output.size == 0:
            return None
        if (places := self.places(node)) is None:
            return None
        shape = x.shape
        # The inner axes first, while there are fewest rows to copy.
        for axis, wanted in sorted(places.items(), reverse=True):
            require(DYNAMIC not in shape[axis:], "the shape is dynamic", node.inputs[0])
            require(min(wanted) >= 0 and max(wanted) < shape[axis], "an index is out of range")
            if list(wanted) != list(range(shape[axis])):
                around = (product(shape[:axis]), shape[axis], product(shape[axis + 1 :]))
                x, shape = _taken(op, x, around, wanted), with_size(shape, axis, len(wanted))
        return passed_on(op, viewed(op, x, node.output.dims), node.output)


def _taken(op: Patch, x: Value, around: tuple[int, int, int], wanted: Sequence[int]) -> Value:
    """`x[:, wanted, :]`, of `x` in the shape `around`. The result may have any shape."""
    outer, length, inner = around
    copies, step = len(wanted) // length, wanted[1] - wanted[0] if len(wanted) > 1 else 1
    if copies > 1 and np.array_equal(wanted, np.arange(length).repeat(copies)):
        return op.TILE(viewed(op, x, (outer, length, 1, inner)), [1, 1, copies, 1])
    is_grid = 1 < step < length == len(wanted) and length % step == 0
    if is_grid and np.array_equal(wanted, np.arange(length).reshape(-1, step).T.ravel()):
        return op.TRANSPOSE(viewed(op, x, (outer, length // step, step, inner)), [0, 2, 1, 3])
    runs = _runs(wanted)
    require(len(runs) <= _MOST_PIECES, "it would take too many slices")
    source = viewed(op, x, around)
    pieces = [
        op.STRIDED_SLICE(
            source, [0, run[0], 0], [0, run[-1] + 1, 0], [1, run.step, 1], begin_mask=5, end_mask=5
        )
        for run in runs
    ]
    return op.CONCATENATION(*pieces, axis=1) if len(pieces) > 1 else pieces[0]


def _runs(places: Sequence[int]) -> list[range]:
    """As few rising sequences of even steps as a greedy walk finds."""
    runs = [range(places[0], places[0] + 1)]
    for last, place in pairwise(places):
        if place > last and (len(runs[-1]) == 1 or runs[-1].step == place - last):
            runs[-1] = range(runs[-1].start, place + 1, place - last)
        else:
            runs.append(range(place, place + 1))
    return runs


class SteppedSlice(_Pick):
    roots = ("REVERSE_V2", "STRIDED_SLICE")

    def places(self, node: Node) -> dict[int, range] | None:
        places = kept_ranges(node, node.output)
        return places if all(places.values()) else None


class FixedGather(_Pick):
    roots = ("GATHER",)

    def places(self, node: Node) -> dict[int, Sequence[int]] | None:
        indices = node.inputs[1].ints
        if not indices or node.option("batch_dims"):
            return None
        return {node.option("axis") % (node.inputs[0].rank or 1): indices}


class NearestNeighbours(_Pick):
    roots = ("RESIZE_NEAREST_NEIGHBOR",)
    numbers = Numbers.QUANTIZED  # It copies values, and the guards see that the scale stays.

    def places(self, node: Node) -> dict[int, Sequence[int]]:
        given, made = (value.dims[1:3] for value in (node.inputs[0], node.output))
        require(min(*given, *made) > 0, "the shape is dynamic", node.inputs[0])
        require(not node.option("align_corners"), "it aligns corners")
        half = bool(node.option("half_pixel_centers"))
        return {axis + 1: _nearest(given[axis], made[axis], half) for axis in range(2)}


def _nearest(given: int, made: int, is_centred: bool) -> list[int]:
    """Kernels find the places in float32 or in 16 bits of fraction, so both have to agree."""
    steps = np.arange(made)
    exact = (2 * steps + is_centred) * given // (2 * made)
    single = np.floor((steps + is_centred / 2).astype("f") * (np.float32(given) / np.float32(made)))
    fixed = exact if is_centred else steps * ((given << 16) // made + 1) >> 16
    agree = (exact == single).all() and (exact == fixed).all()
    require(agree, "kernels round this ratio differently")
    return [*map(int, exact)]


class Blocks(Workaround):
    roots = ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, side = node.inputs[0], node.option("block_size")
        if x.rank != 4 or side < 1 or x.quantization != node.output.quantization:
            return None
        deep = x if node.op == "DEPTH_TO_SPACE" else node.output
        batch, height, width, depth = deep.dims
        require(min(height, width, depth) > 0, "the shape is dynamic", x)
        middle = (width, side) if deep is x else (side, width)
        source = viewed(op, x, (product((batch, height)), *middle, depth // side))
        return viewed(op, op.TRANSPOSE(source, [0, 2, 1, 3]), node.output.dims)


PASSES = [
    Pass(
        "decompose_fixed_picks",
        "Lower a GATHER with constant indices, REVERSE_V2, a strided slice or a nearest resize to "
        "slices, TILE or TRANSPOSE.",
        *(SteppedSlice, FixedGather, NearestNeighbours),
    ),
    Pass(
        "decompose_depth_to_space",
        "Lower DEPTH_TO_SPACE and SPACE_TO_DEPTH to TRANSPOSE.",
        Blocks,
    ),
]
