"""Rotary embeddings that turn neighbouring elements, as in GPT-J and Meta's Llama.

Taking out the even and the odd elements and joining them again copies each by itself. One
REVERSE_V2 swaps all pairs several times as fast. The ROPE operator turns only halves.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circlepass.analysis.slices import read_cut
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import DYNAMIC, Array, Shape
from circlepass.match.expressions import behind_views
from circlepass.ops import axis_cuts
from circlepass.passes.common.views import reshaped
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, constant, factor, ops, viewed
from circlepass.rewrite.weights import stored_like


class _Alternate(NamedTuple):
    """Every other element of `source`, which has `shape` once each pair lies on its last axis."""

    source: Value
    shape: Shape
    first: int


def _alternate(value: Value) -> _Alternate | None:
    value = behind_views(value)[-1]
    if cut := read_cut(value):
        shape = cut.source.dims
        if len(shape) < 2 or (cut.axis + 1, cut.length) != (len(shape), 2) or shape[-2] == DYNAMIC:
            return None
        return _Alternate(cut.source, (*shape[:-2], 2 * shape[-2]), cut.start)
    node = value.made_by("STRIDED_SLICE")
    cuts = axis_cuts(node) if node else None
    shape = node.inputs[0].dims if node else ()
    if not node or not cuts or [each.axis for each in cuts] != [*range(len(shape))]:
        return None
    if shape[-1] % 2 or not all(c.keeps_all(n) for c, n in zip(cuts[:-1], shape, strict=False)):
        return None
    taken = range(shape[-1])[cuts[-1].cut or slice(0)]
    is_alternate = taken in (range(0, shape[-1], 2), range(1, shape[-1], 2))
    return _Alternate(node.inputs[0], shape, taken[0]) if taken and is_alternate else None


def _part(value: Expr, first: int) -> Expr:
    return value.where(lambda v: (found := _alternate(v)) and found.first == first, dtype="float32")


def _is_in_pairs(value: Value) -> bool:
    node, shape = value.producer, value.shape or (0,)
    return bool(node and shape[-1] == 2 and node.option("axis") in (-1, len(shape) - 1))


def _paired(first: Expr, second: Expr) -> Expr:
    joint = ops("CONCATENATION", "PACK")(viewed(first), viewed(second)).named("joint")
    return joint.where(_is_in_pairs, dtype="float32")


def _swapped(op: Patch, even: Value, odd: Value, joint: Node) -> tuple[Value, Value] | None:
    """x, and x with its pairs swapped, if `joint` has the layout of those pairs."""
    whole, other = _alternate(even), _alternate(odd)
    if not whole or not other or whole[:2] != other[:2] or not can_reshape_to(whole.shape):
        return None
    *outer, width = whole.shape
    if joint.output.shape != (*outer, width // 2, 2):
        return None
    op.boundary -= {even, odd}
    op.stop_at(whole.source)
    x = reshaped(op, whole.source, whole.shape)
    return x, op.RESHAPE(op.REVERSE_V2(op.RESHAPE(x, [-1, width // 2, 2]), [2]), whole.shape)


def _signs(*factors: Value | None) -> list[float] | None:
    signs = [1 if each is None else each.scalar or 0 for each in factors]
    return signs if {*map(abs, signs)} == {1} else None


class SwappedPairs(Pattern):
    """stack(-odd, even) * sin, to which x * cos is added."""

    def pattern(self, even: Expr, odd: Expr, up: Expr, sin: Expr) -> Expr:
        return ops.MUL(viewed(_paired(factor(up) * _part(odd, 1), _part(even, 0))), sin)

    def replacement(
        self, op: Patch, joint: Node, even: Value, odd: Value, up: Value | None, sin: Value
    ) -> Value | None:
        signs, both = _signs(up, None), _swapped(op, even, odd, joint)
        others = [value for value in op.root.inputs if value is not sin]
        if not signs or not both or any(v.shape != both[0].shape for v in others):
            return None
        # The signs go to the table, where they fold, or serve every layer.
        table = op.MUL(sin, np.tile(signs, joint.output.dims[-2]))
        return op.activated(op.MUL(both[1], table))


class RotatedPairs(Pattern):
    """stack(even * cos - odd * sin, odd * cos + even * sin), as a complex product is spelt."""

    def pattern(
        self, even: Expr, odd: Expr, cos: Expr, sin: Expr, cos2: Expr, sin2: Expr, up: Expr, k: Expr
    ) -> Expr:
        even, odd = _part(even, 0), _part(odd, 1)
        first = even * constant(cos) + factor(up) * odd * constant(sin)
        return _paired(first, odd * constant(cos2) + factor(k) * even * constant(sin2))

    def replacement(
        self,
        op: Patch,
        even: Value,
        odd: Value,
        cos: Value,
        sin: Value,
        cos2: Value,
        sin2: Value,
        up: Value | None,
        k: Value | None,
    ) -> Value | None:
        signs, both, shape = _signs(up, k), _swapped(op, even, odd, op.root), op.root.output.shape
        if not (signs and both and shape) or even.shape != odd.shape:
            return None
        if (parts := even.dims) not in (shape[:-1], (*shape[:-1], 1)):
            return None
        straight = _table(cos, cos2, [1, 1], parts, shape[:-1])
        crossed = _table(sin, sin2, signs, parts, shape[:-1])
        if straight is None or crossed is None:
            return None
        op.release(cos, cos2, sin, sin2)
        tables = _once(op, straight, cos, cos2), _once(op, crossed, sin, sin2)
        return op.RESHAPE(op.ADD(*map(op.MUL, both, tables)), shape)


def _table(
    first: Value, second: Value, signs: list[float], parts: Shape, halved: Shape
) -> Array | None:
    """Interleave the two tables along the last axis, if each has an entry for each pair."""
    shape = first.dims
    if shape != second.shape or len(shape) > len(parts):
        return None
    shape = shape if parts == halved else shape[:-1] if shape[-1:] == (1,) else ()
    fits = all(n in (1, size) for n, size in zip(shape[::-1], halved[::-1], strict=False))
    if shape[-1:] != halved[-1:] or not fits:
        return None
    numbers = [np.reshape(np.asarray(each.const), shape) for each in (first, second)]
    return np.asarray(np.stack(numbers, -1) * signs).reshape(*shape[:-1], -1)


def _once(op: Patch, numbers: Array, first: Value, second: Value) -> Value:
    """All the layers that shared the old tables share the new one."""
    known: Value | None = op.context.memory.get(key := (__name__, first, second))
    if known is None or not known.users or not np.array_equal(np.asarray(known.const), numbers):
        known = op.context.memory[key] = stored_like(op, numbers, first)
    return known
