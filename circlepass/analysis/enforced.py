"""Proves which sizes a graph enforces: at any other, one of its kernels reports an error.

A size that a caller can change is a symbol with a declared value. Two facts can be proved of it:
that it is at least that value, and that it is at most that value. Each operator adds implications
between such facts, and only those that its kernel checks, in XNNPACK too: that one lets a SLICE
reach past the end, for one. A size with both facts is enforced.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TypeAlias

from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ops import (
    LAYERS,
    PADS,
    VIEWS,
    ShapeError,
    axis_sources,
    data,
    infer,
    names,
    of_kind,
)
from circlepass.ops.table.conversions import SameShape


class Bound(IntEnum):
    """The value is the step from the declared size that the bound rules out."""

    AT_LEAST = -1
    AT_MOST = 1


@dataclass(frozen=True, eq=False)
class Size:
    """Axes that share one Size are equal in every run."""

    declared: int
    """DYNAMIC if the file declares none. Nothing is then proved of it."""


InputBound: TypeAlias = tuple[Value, int, Bound]
"""An input, one of its axes, and the side on which the declared size bounds that axis."""
_Fact: TypeAlias = tuple[Size, Bound]

_MONOTONIC = PADS | names(
    "AVERAGE_POOL_2D CONV_2D CONV_3D DEPTHWISE_CONV_2D DEPTH_TO_SPACE L2_POOL_2D MAX_POOL_2D "
    "SPACE_TO_DEPTH SPLIT TILE"
)
"""Each axis of the result follows from that axis of the data alone, and never falls as it grows."""
_SAME_SHAPE = of_kind(SameShape)
_MAX_PARTS = 64
_NEVER_BROADCAST = names("ADD_N CONCATENATION PACK")


class SizeBounds:
    """What holds in each run that succeeds. The graph shows DYNAMIC for each size in doubt."""

    def __init__(
        self, inputs: Sequence[Value], nodes: Iterable[Node], known: Iterable[InputBound] = ()
    ) -> None:
        self._inputs = inputs
        self._sizes: dict[Value, list[Size]] = {}
        self._proved: set[_Fact] = set()
        self._features: set[Size] = set()
        self._waiting: dict[_Fact, list[tuple[set[_Fact], _Fact]]] = defaultdict(list)
        for value, axis, bound in known:
            if value in inputs:
                self._imply((), (self._of(value)[axis], bound))
        for node in nodes:
            values = [value for value in (*node.inputs, *node.outputs) if value]
            is_open = any(value.static_shape is None for value in values)
            if is_open and node.outputs and all(map(_has_rank, values)):
                self._visit(node)

    def of_inputs(self) -> Iterator[InputBound]:
        for value in self._inputs:
            for axis, size in enumerate(self._of(value)):
                yield from ((value, axis, b) for b in Bound if (size, b) in self._proved)

    def nearly_enforced(self) -> Iterator[tuple[Value, int]]:
        """The inputs' axes that weights are made for, or that are bounded on one side.

        Other sizes run there only by accident: as a 1 that broadcasts, as groups of a convolution,
        or as more rows of a FULLY_CONNECTED.
        """
        for value in self._inputs:
            for axis, size in enumerate(self._of(value)):
                is_bounded = any((size, bound) in self._proved for bound in Bound)
                if size.declared > 1 and (is_bounded or size in self._features):
                    yield value, axis

    def tighter_shapes(self) -> dict[Value, Shape | None]:
        """The shapes in which a size that the graph shows as DYNAMIC is enforced."""
        found: dict[Value, Shape | None] = {}
        for value, sizes in self._sizes.items():
            shape = tuple(
                size.declared if shown == DYNAMIC and self._is_enforced(size) else shown
                for size, shown in zip(sizes, value.dims, strict=True)
            )
            if sizes and shape != value.shape:
                found[value] = shape
        return found

    def _is_enforced(self, size: Size) -> bool:
        return all((size, bound) in self._proved for bound in Bound)

    def _of(self, value: Value) -> list[Size]:
        if value not in self._sizes:
            shown = value.dims
            declared = value.declared_shape if _has_rank(value) else shown
            pairs = zip(shown, declared or (), strict=True)
            self._sizes[value] = [Size(n) if a == DYNAMIC else self._fixed(a) for a, n in pairs]
        return self._sizes[value]

    def _fixed(self, declared: int) -> Size:
        self._enforce(size := Size(declared))
        return size

    def _enforce(self, size: Size, bounds: Iterable[Bound] = Bound) -> None:
        for bound in bounds:
            self._imply((), (size, bound))

    def _imply(self, premises: Iterable[_Fact], conclusion: _Fact) -> None:
        if conclusion[0].declared <= 0 or conclusion in self._proved:
            return
        missing = {fact for fact in premises if fact not in self._proved}
        for fact in missing:
            self._waiting[fact].append((missing, conclusion))
        pending = [] if missing else [conclusion]
        while pending:
            self._proved.add(fact := pending.pop())
            for others, follower in self._waiting.pop(fact, ()):
                others.discard(fact)
                if not others:
                    pending.append(follower)

    def _visit(self, node: Node) -> None:
        sources = axis_sources(node) or []
        if node.op in _SAME_SHAPE:
            sources = [{0: axis} for axis in range(node.inputs[0].rank or 0)]
        for axis, places in enumerate(sources):
            if places and node.output.rank == len(sources):
                self._pass_on(node, axis, [self._of(node.inputs[p])[n] for p, n in places.items()])
        if node.op in _MONOTONIC and _has_fixed_parameters(node):
            for axis in range(data(node).rank or 0):
                self._follow(node, axis)
        if node.op in VIEWS:
            self._balance(self._of(node.inputs[0]), self._of(node.output), is_product=True)
        if check := _CHECKS.get(node.op):
            check(self, node)

    def _pass_on(self, node: Node, axis: int, sizes: Sequence[Size]) -> None:
        """The results' `axis` comes from these `sizes`, which are equal or broadcast."""
        sizes, result = list(dict.fromkeys(sizes)), self._of(node.output)[axis]
        if len(sizes) == 1 or node.op in _NEVER_BROADCAST:
            for value in node.outputs:
                # A size that is only handed on needs no implications.
                is_open = value.dims[axis] == DYNAMIC
                is_same = is_open and len(sizes) == 1 and sizes[0].declared == result.declared
                for size in () if is_same else sizes:
                    self._balance([size], [self._of(value)[axis]])
                if sizes[0].declared == result.declared:
                    self._of(value)[axis] = sizes[0]
            return
        self._imply([(size, Bound.AT_MOST) for size in sizes], (result, Bound.AT_MOST))
        for size in sizes:
            # It is the result's size, or else 1.
            if size.declared == result.declared:
                self._imply([(result, Bound.AT_MOST)], (size, Bound.AT_MOST))
            if size.declared == result.declared > 1:
                self._imply([(size, Bound.AT_LEAST)], (result, Bound.AT_LEAST))
                self._imply([(size, bound) for bound in Bound], (result, Bound.AT_MOST))

    def _follow(self, node: Node, axis: int) -> None:
        """The result's `axis` is a monotonic function of the data's, which a stride flattens."""
        size, result = self._of(data(node))[axis], self._of(node.output)[axis]
        if size is result or size.declared <= 0:
            return
        if self._result_at(node, axis, 0) != result.declared:
            return
        for bound in Bound:
            self._imply([(size, bound)], (result, bound))
            beyond = self._result_at(node, axis, bound)
            if beyond is not None and beyond != result.declared:
                self._imply([(result, bound)], (size, bound))

    def _result_at(self, node: Node, axis: int, step: int) -> int | None:
        source = data(node)
        shape = [size.declared + step * (n == axis) for n, size in enumerate(self._of(source))]
        stand_in = replace(source, shape=tuple(shape))
        inputs = [stand_in if value is source else value for value in node.inputs]
        try:
            types = infer(replace(node, inputs=inputs))
        except ShapeError:
            return None
        return types[0].shape[axis] if types and types[0].shape else None

    def _balance(self, left: list[Size], right: list[Size], is_product: bool = False) -> None:
        """The sums or the products of both sides are equal."""
        if any(size.declared <= 0 for size in (*left, *right)):
            return
        for ours, theirs in ((left, right), (right, left)):
            for place, size in enumerate(ours):
                others = [*ours[:place], *ours[place + 1 :]]
                for bound in Bound:
                    premises = [(each, bound) for each in theirs]
                    # No factor of a product above 0 is 0.
                    if not (is_product and size.declared == 1 and bound is Bound.AT_LEAST):
                        premises += [(each, Bound(-bound)) for each in others]
                    self._imply(premises, (size, bound))

    def _convolution(self, node: Node) -> None:
        """CONV_2D takes a multiple of its weights' channels, and a depthwise one a divisor."""
        channels, weights = self._of(data(node))[-1], node.inputs[1].static_shape
        if weights and channels.declared == weights[-1]:
            bounds = {"CONV_2D": [Bound.AT_LEAST], "DEPTHWISE_CONV_2D": [Bound.AT_MOST]}
            self._enforce(channels, bounds.get(node.op, Bound))

    def _fully_connected(self, node: Node) -> None:
        sizes, depth = self._of(node.inputs[0]), self._of(node.inputs[1])[-1]
        if node.option("keep_num_dims"):
            self._balance(sizes[-1:], [depth])
        else:
            self._balance(sizes, [self._of(node.output)[0], depth], is_product=True)
            self._features.update(size for size in sizes[-1:] if size.declared == depth.declared)

    def _batch_matmul(self, node: Node) -> None:
        left = self._of(node.inputs[0])[-2 if node.option("adj_x") else -1]
        self._balance([left], [self._of(node.inputs[1])[-1 if node.option("adj_y") else -2]])

    def _concatenation(self, node: Node) -> None:
        results = self._of(node.output)
        columns = zip(results, *map(self._of, node.inputs), strict=False)
        for axis, (result, *parts) in enumerate(columns):
            if axis != node.option("axis") % len(results):
                for part in parts:
                    self._balance([part], [result])
            elif len(parts) <= _MAX_PARTS:
                self._balance(parts, [result])

    def _uneven_split(self, node: Node) -> None:
        if (axes := node.inputs[2].ints) and len(node.outputs) <= _MAX_PARTS:
            pieces = [self._of(value)[axes[0]] for value in node.outputs]
            self._balance(pieces, [self._of(node.inputs[0])[axes[0]]])

    def _squeeze(self, node: Node) -> None:
        for axis in node.option("squeeze_dims") or ():
            self._enforce(self._of(node.inputs[0])[axis])

    def _unpack(self, node: Node) -> None:
        self._enforce(self._of(node.inputs[0])[node.option("axis")])

    def _broadcast_to(self, node: Node) -> None:
        pairs = zip(self._of(node.inputs[0])[::-1], self._of(node.output)[::-1], strict=False)
        for size, result in pairs:
            if size.declared == result.declared:
                self._imply([(result, Bound.AT_MOST)], (size, Bound.AT_MOST))

    def _recurrent(self, node: Node) -> None:
        """The input's weights fix its features."""
        weights = node.input(2 if "LSTM" in node.op else 1)
        if weights and weights.rank == 2 and not node.option("kernel_type"):
            self._balance(self._of(node.inputs[0])[-1:], self._of(weights)[-1:])


def _has_rank(value: Value) -> bool:
    return value.shape is not None and len(value.shape) == len(value.declared_shape or ())


def _has_fixed_parameters(node: Node) -> bool:
    """A convolution's result follows from its weights' shape, and any other from their values."""
    others = [value for value in node.inputs if value and value is not data(node)]
    return all(value.size if node.op in LAYERS else value.is_const for value in others)


_CHECKS: dict[str, Callable[[SizeBounds, Node], None]] = {
    "BATCH_MATMUL": SizeBounds._batch_matmul,
    "BROADCAST_TO": SizeBounds._broadcast_to,
    "CONCATENATION": SizeBounds._concatenation,
    "CONV_2D": SizeBounds._convolution,
    "DEPTHWISE_CONV_2D": SizeBounds._convolution,
    "FULLY_CONNECTED": SizeBounds._fully_connected,
    "LSTM": SizeBounds._recurrent,
    "SPLIT_V": SizeBounds._uneven_split,
    "SQUEEZE": SizeBounds._squeeze,
    "TRANSPOSE_CONV": SizeBounds._convolution,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": SizeBounds._recurrent,
    "UNIDIRECTIONAL_SEQUENCE_RNN": SizeBounds._recurrent,
    "UNPACK": SizeBounds._unpack,
}
