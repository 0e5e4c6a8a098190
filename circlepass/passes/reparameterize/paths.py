"""Operators that copy or average positions, and treat each channel alike."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from circlepass.analysis.views import can_reshape_to
from circlepass.ir import ACTIVATION, DYNAMIC, Node, Padding, Shape, Value
from circlepass.ir.constants import is_unpacked
from circlepass.ops import RESIZES, VIEWS, names, passed_axes
from circlepass.passes.common.views import INEXPRESSIBLE
from circlepass.rewrite import Patch, require
from circlepass.rewrite.patch import Context

MOVES = VIEWS | {"TRANSPOSE"}
COPIES = names("BROADCAST_TO CONCATENATION GATHER MUL RESIZE_NEAREST_NEIGHBOR TILE")
"""CONCATENATION counts where it joins one value with itself, and MUL where it is by ones."""
BLENDS = names("AVERAGE_POOL_2D RESIZE_BILINEAR")
_LONGEST = 8


def source_of(context: Context, node: Node) -> Value | None:
    """What `node` moves, copies or averages, if it is known whether that grows or shrinks."""
    source = node.inputs[0]
    if node.op == "MUL":
        ones, source = sorted(node.inputs, key=lambda each: not each.is_const)
        is_copy = ones.is_const and source.shape != node.output.shape and ones.scalar == 1
        return source if is_copy and source.shape and node.output.shape else None
    before, after = source.declared_shape, node.output.declared_shape
    if not before or not after or 0 in before or 0 in after:
        return None
    if node.op in RESIZES:
        is_known = before[1:3] == (1, 1) or DYNAMIC not in (*before[1:3], *after[1:3])
    elif node.op == "AVERAGE_POOL_2D":
        strides = node.option("stride_h"), node.option("stride_w")
        keeps_sizes = strides == (1, 1) and node.option("padding") == Padding.SAME
        is_known = keeps_sizes or DYNAMIC not in before[1:3]
    elif node.op == "GATHER":
        is_listed = node.inputs[1].is_const and not node.option("batch_dims")
        is_known = is_listed and before[node.option("axis")] != DYNAMIC
    elif node.op == "CONCATENATION":
        is_known = len(set(node.inputs)) == 1
    else:
        is_known = node.op not in ("BROADCAST_TO", "MEAN", "SUM", "TILE") or node.inputs[1].is_const
    return source if is_known and source.shape and node.output.shape else None


def carried(node: Node, source: Value) -> dict[int, int]:
    """Where the fixed axes of `source` that pass untouched end up. All count from the back."""
    before, after = source.dims, node.output.dims
    if node.op == "BROADCAST_TO":  # Its operand names every size, so the table passes no axis.
        passed = {n: n for n in range(-1, -1 - len(before), -1) if before[n] == after[n]}
    else:
        passed = passed_axes(node, node.inputs.index(source))
    return {old: new for old, new in passed.items() if before[old] != DYNAMIC}


@dataclass(frozen=True)
class Hop:
    node: Node
    source: Value
    axis: int | None
    """The channels in the node's result."""

    def repeated(self, op: Patch, x: Value, channels: int | None) -> Value:
        node, shape = self.node, self.node.output.dims
        inputs = [x if each is self.source else each for each in node.inputs]
        if self.axis is not None and channels is not None and channels != shape[self.axis]:
            shape = _with_size(shape, self.axis, channels)
            op.stop_at(*(each for each in node.inputs if each is not self.source))
            if node.op in VIEWS:
                require(can_reshape_to(shape), INEXPRESSIBLE, node.output)
                return op.RESHAPE(x, shape)
            if node.op == "BROADCAST_TO":
                return op.BROADCAST_TO(
                    x, _with_size(node.inputs[1].ints or (), self.axis, channels)
                )
            if node.op == "MUL":
                ones = next(each.dims for each in node.inputs if each is not self.source)
                return op.MUL(x, np.ones(_with_size(ones, self.axis, 1), np.float32))
        plain = {ACTIVATION: 0} if node.activation else {}
        return op.clone(node, inputs, Value(x.dtype, shape), **plain)


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if n == axis else each for n, each in enumerate(shape, -len(shape)))


@dataclass(frozen=True)
class Path:
    """The operators from `start` on, in the order in which they run."""

    start: Value
    axis: int | None
    """The channels in `start`, counted from the back. None where no axis is followed."""
    hops: tuple[Hop, ...] = ()

    def longer(self, context: Context, kinds: frozenset[str]) -> Iterator[Path]:
        """This path with one more operator of `kinds` in front, then with two, and so on."""
        path = self
        while len(path.hops) < _LONGEST and (node := path.start.producer) and node.op in kinds:
            source = None if node.activation else source_of(context, node)
            if source is None or is_unpacked(source):
                return
            axis = None
            if path.axis is not None:
                axes = carried(node, source)
                axis = next((n for n in axes if axes[n] == path.axis), None)
                if axis is None:
                    return
            path = Path(source, axis, (Hop(node, source, path.axis), *path.hops))
            yield path

    def from_smallest(self, context: Context, kinds: frozenset[str]) -> Path | None:
        """The path back to the smallest tensor, through moves and at least one of `kinds`."""

        def cost(path: Path) -> tuple[int, bool, int]:
            shape = path.start.declared_shape or ()
            return abs(prod(shape)), path.axis != -1, len(shape)

        paths = self.longer(context, kinds | MOVES)
        return min((each for each in paths if not each.ops <= MOVES), key=cost, default=None)

    @property
    def ops(self) -> set[str]:
        return {hop.node.op for hop in self.hops}

    @property
    def only_copies(self) -> bool:
        return self.ops <= COPIES | MOVES

    def repeated(self, op: Patch, x: Value, channels: int | None = None) -> Value:
        """The same operators on `x`, which is shaped like `start` but may have other `channels`."""
        for hop in self.hops:
            x = hop.repeated(op, x, channels)
        return x
