"""An integer MEAN over other axes. It stays one operator, since each would round."""

from __future__ import annotations

from math import isqrt

from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ops import product, worked_axes
from circlepass.passes.common.low_rank import transposed, viewed
from circlepass.rewrite import Numbers, Pass, Patch, require
from circlepass.rewrite.workaround import Workaround


class _Regrouped(Workaround):
    roots = ("MEAN",)
    numbers = Numbers.REQUANTIZED  # LiteRT has a kernel of its own for the height and the width.

    def averaged(self, op: Patch, node: Node, batch: list[int], axes: list[int]) -> Value:
        """Build the mean, in any shape. `batch` holds axis 0 if that is dynamic and stays first."""
        raise NotImplementedError

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, shape = node.inputs[0], node.inputs[0].dims
        if not x.is_quantized or not shape:
            return None
        axes = require(worked_axes(node), "its axes are computed")
        batch = [0] if shape[0] == DYNAMIC and 0 not in axes else []
        require(min(shape[len(batch) :]) > 0, "the shape is dynamic", x)
        return viewed(op, self.averaged(op, node, batch, axes), node.output.dims)


class AlongRows(_Regrouped):
    def averaged(self, op: Patch, node: Node, batch: list[int], axes: list[int]) -> Value:
        x, kept = node.inputs[0], _others(node, batch, axes)
        is_one_run = axes == list(range(axes[0], axes[-1] + 1))
        inner = [axis for axis in kept if is_one_run and axis > axes[-1]]
        outer = [axis for axis in kept if axis not in inner]
        lead, rows, length, depth = _sizes(x, batch, outer, axes, inner)
        shape = (lead, rows, 1, length) if depth == 1 else (lead, rows, length, depth)
        source = viewed(op, _ordered(op, x, [*batch, *outer, *axes, *inner]), shape)
        return op.clone(node, [source, [3 if depth == 1 else 2]], keep_dims=True)


class OverASquare(_Regrouped):
    """Averages over two axes, where the length is too much for one."""

    def averaged(self, op: Patch, node: Node, batch: list[int], axes: list[int]) -> Value:
        x, kept = node.inputs[0], _others(node, batch, axes)
        lead, length, depth = _sizes(x, batch, axes, kept)
        side = max(each for each in range(1, isqrt(length) + 1) if length % each == 0)
        moved = _ordered(op, x, [*batch, *axes, *kept])
        source = viewed(op, moved, (lead, side, length // side, depth))
        # With `keep_dims`, LiteRT takes that kernel, which adds a bias of up to half a step.
        return op.clone(node, [source, [1, 2]], keep_dims=False)


def _others(node: Node, *groups: list[int]) -> list[int]:
    return [a for a in range(node.inputs[0].rank or 0) if not any(a in each for each in groups)]


def _sizes(x: Value, *groups: list[int]) -> Shape:
    return tuple(product(x.dims[axis] for axis in each) for each in groups)


def _ordered(op: Patch, x: Value, axes: list[int]) -> Value:
    """Return `x` with its elements in the order of these axes."""
    long = [axis for axis in axes if x.dims[axis] != 1]
    if long == sorted(long):
        return x
    return transposed(op, x, x.dims, tuple(axes)) if x.size else op.TRANSPOSE(x, axes)


PASSES = [
    Pass(
        "regroup_mean_axes",
        "Lower an integer MEAN over unsupported axes to one over the rows of an image.",
        *(AlongRows, OverASquare),
    )
]
