"""Tells which dynamic dimensions are equal, or are products of one another.

Each unknown size gets a prime of its own, larger than any real size. Equality, products and
divisibility of sizes are then those of plain integers, and hold whatever the sizes turn out to be.
"""

from __future__ import annotations

import itertools
import math
from contextlib import suppress
from dataclasses import replace
from functools import cache

from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ops import (
    FIRST_SYMBOL,
    ShapeError,
    Tracer,
    axis_sources,
    entry_of,
    infer,
    reshape_target,
)

_MAX_DEPTH = 16
_MAX_TRACED = 64


def plain_shape(sizes: Shape) -> Shape:
    """`sizes` with DYNAMIC in the place of each symbol."""
    return tuple(DYNAMIC if size >= FIRST_SYMBOL else size for size in sizes)


class Symbols(Tracer):
    """Gives shapes with a symbol for each DYNAMIC. Only those of one instance can be compared."""

    def __init__(self, at_declared_sizes: bool = False) -> None:
        super().__init__()
        self._at_declared_sizes = at_declared_sizes
        self._shapes: dict[Value, Shape] = {}
        self._count = self._depth = self._traced_count = 0

    def shape(self, value: Value) -> Shape | None:
        """Ask for the earlier of two values first: the later one is then traced back to it."""
        shape = value.declared_shape if self._at_declared_sizes else value.shape
        if shape is None or DYNAMIC not in shape:
            return shape
        if value not in self._shapes:
            if not self._depth:
                self._steps = self._traced_count = 0
            self._depth += 1
            self._traced_count += 1
            is_near = self._depth <= _MAX_DEPTH and self._traced_count <= _MAX_TRACED
            node = value.producer if is_near else None
            traced = self._traced(node) if node else None
            self._depth -= 1
            if traced is None or len(traced) != len(shape):
                traced = shape
            sizes = [b if a == DYNAMIC else a for a, b in zip(shape, traced, strict=True)]
            self._shapes[value] = tuple(self._fresh() if n == DYNAMIC else n for n in sizes)
        return self._shapes[value]

    def has_met(self, value: Value) -> bool:
        """Whether `value` is dynamic, and was asked for or lies above one that was."""
        return value in self._shapes

    def _traced(self, node: Node) -> Shape | None:
        if node.op == "RESHAPE":
            return self._reshaped(node)
        if node.op == "FILL":
            return self._stated_shape(node.inputs[0])
        if node.op == "RANGE" and (node.inputs[0].ints, node.inputs[2].ints) == ((0,), (1,)):
            return self._stated_shape(node.inputs[1])
        if entry_of(node.op).copies_sizes or node.option("squeeze_dims"):
            inputs = [*map(self._symbolic, node.inputs)]
            with suppress(ShapeError):  # Two sizes meet that are not known to be equal.
                types = infer(replace(node, inputs=inputs))
                return types[0].shape if types and len(types) == 1 else None
        return tuple(self._passed(node, each or {}) for each in axis_sources(node) or ())

    def _symbolic(self, value: Value) -> Value:
        return value if value.size or not value else replace(value, shape=self.shape(value))

    def _stated_shape(self, value: Value) -> Shape:
        return tuple(size if size and size > 0 else DYNAMIC for size in self.elements(value) or ())

    def _passed(self, node: Node, sources: dict[int, int]) -> int:
        """Of two sizes that are not known to be equal, either may turn out to be 1."""
        sizes = {(self.shape(node.inputs[place]) or ())[axis] for place, axis in sources.items()}
        return sizes.pop() if len(sizes) == 1 else DYNAMIC

    def _reshaped(self, node: Node) -> Shape | None:
        source, declared = self.shape(node.inputs[0]), node.output.dims
        target = reshape_target(node, self.elements)
        if target is None or len(target) != len(declared):
            target = declared
        sizes = [
            known if known != DYNAMIC else size if size and size > 0 else DYNAMIC
            for known, size in zip(declared, target, strict=True)
        ]
        rest = math.prod(size for size in sizes if size != DYNAMIC)
        if source is not None and sizes.count(DYNAMIC) == 1 and rest:
            size, remainder = divmod(math.prod(source), rest)
            if not remainder:
                sizes[sizes.index(DYNAMIC)] = size
        return tuple(sizes)

    def _fresh(self) -> int:
        self._count += 1
        return _prime(self._count)


@cache
def _prime(number: int) -> int:
    """Find a prime in this stretch of 1024 numbers. No stretch lacks one at this height."""
    odd = itertools.count(FIRST_SYMBOL + 1024 * number + 1, 2)
    return next(n for n in odd if all(pow(base, n - 1, n) == 1 for base in (2, 3, 5, 7, 11)))
