"""Rotary position embeddings: x * cos + concat(-upper, lower) * sin, over the halves of x."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from circlepass.analysis.slices import read_cut
from circlepass.match.expressions import anything
from circlepass.passes.common.norm_forms import has_kernel
from circlepass.passes.common.views import reshaped, sliced
from circlepass.passes.fuse.norms.interleaved_rope import RotatedPairs, SwappedPairs
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, constant, factor, ops, require
from circlepass.rewrite import Pass
from circlepass.rewrite.weights import stored_like

_SMALL_TABLE = 1 << 16
"""A table of this many elements may be stored a second time."""


class Table(NamedTuple):
    """The factors of the two halves of the result: one value for both, or one for each."""

    parts: tuple[Value, ...]
    signs: tuple[float, float] = (1, 1)


def _which_half(value: Value) -> float | None:
    """0 for the lower half of the last axis of another value, and 1 for the upper."""
    cut = read_cut(value)
    if cut is None or cut.axis + 1 != cut.source.rank:
        return None
    is_half = value.shape == (*cut.source.dims[:-1], cut.length / 2)
    return 2 * cut.start / cut.length if is_half else None


def _half(x: Expr, which: int) -> Expr:
    cut = ops("SLICE", "SPLIT_V", "STRIDED_SLICE")(x, ...) | ops.SPLIT(anything, x, ...)
    return cut.where(lambda v: _which_half(v) == which, "this is not its half of the last axis")


def _is_along_last_axis(value: Value) -> bool:
    return bool(value.producer and value.producer.option("axis") in (-1, (value.rank or 0) - 1))


def _joined(first: Expr, second: Expr) -> Expr:
    joint = ops.CONCATENATION(first, second).named("joint")
    return joint.where(_is_along_last_axis, dtype="float32")


def _stored(op: Patch, table: Table, width: int) -> Value | None:
    """`table` as one value with the signs in it. All the layers that shared it still do."""
    first = table.parts[0]
    if table == Table((first,)):
        return first
    known: Value | None = op.context.memory.get(table)
    if known is not None and known.users:
        return known
    if not first.is_const or first.dims[-1:] != (width // len(table.parts),):
        return None
    if (first.size or 0) > _SMALL_TABLE and not (len(table.parts) == 1 and _only_rotates(first)):
        return None
    numbers = np.concatenate([np.asarray(part.const) for part in table.parts], axis=-1)
    stored = stored_like(op, numbers * np.repeat(table.signs, width // 2), first)
    op.context.memory[table] = stored
    return stored


def _only_rotates(table: Value) -> bool:
    def multiplies_halves(user: Node) -> bool:
        return user.op == "MUL" and any(each.made_by("CONCATENATION") for each in user.inputs)

    return all(map(multiplies_halves, table.users))


class Rope(Pattern):
    is_speculative = True

    def pattern(
        self, x: Expr, cos: Expr, sin: Expr, cos2: Expr, sin2: Expr, up: Expr, down: Expr
    ) -> Expr:
        """Either the halves are swapped, or each is rotated on its own and they are joined last."""
        lower, upper = _half(x, 0), _half(x, 1)
        turned = _joined(upper | factor(up) * upper, lower | factor(down) * lower)
        first = lower * constant(cos) + factor(up) * upper * constant(sin)
        second = upper * constant(cos2) + factor(down) * lower * constant(sin2)
        return ops.ADD(ops.MUL(x, cos), ops.MUL(turned, sin)) | _joined(first, second)

    def replacement(
        self,
        op: Patch,
        x: Value,
        cos: Value,
        sin: Value,
        cos2: Value | None,
        sin2: Value | None,
        up: Value | None,
        down: Value | None,
    ) -> Value | None:
        first, second = (1 if sign is None else sign.scalar or 0 for sign in (up, down))
        if abs(first) != 1 or abs(second) != 1:
            return None
        require(op.root.output.shape == x.shape, "a table broadcasts the result to a larger shape")
        if cos2 is None or sin2 is None:
            result = self._rotated(op, x, Table((cos,)), Table((sin,), (first, second)))
            return result and op.activated(result)
        require(cos.shape == sin.shape == cos2.shape == sin2.shape, "the tables differ in shape")
        return self._rotated(op, x, Table((cos, cos2)), Table((sin, sin2), (first, second)))

    def _rotated(self, op: Patch, x: Value, cos: Table, sin: Table) -> Value | None:
        """x * cos + concat(upper, lower) * sin."""
        *outer, width = x.dims
        op.release(*(part for part in (*cos.parts, *sin.parts) if part.is_const))
        if kernel := _as_rope(op, x, cos, sin, width):
            return kernel
        straight, crossed = _stored(op, cos, width), _stored(op, sin, width)
        if straight is None or (crossed is None and len(sin.parts) > 1):
            return None
        turned = self.halves(op, x, len(outer), width // 2)[::-1]
        if crossed is None:
            turned = [v if n > 0 else op.NEG(v) for v, n in zip(turned, sin.signs, strict=True)]
        swapped = op.CONCATENATION(*turned, axis=len(outer))
        return op.ADD(op.MUL(x, straight), op.MUL(swapped, crossed or sin.parts[0]))

    def halves(self, op: Patch, x: Value, axis: int, size: int) -> list[Value]:
        splits = (user for user in x.users if [*map(_which_half, user.outputs)] == [0, 1])
        return (next(splits, None) or op.node("SPLIT", [axis, x], {"num_splits": 2})).outputs


class RopeBySlices(Rope):
    """Takes one operator more, for targets where the pieces of a SPLIT may not be joined again."""

    def halves(self, op: Patch, x: Value, axis: int, size: int) -> list[Value]:
        return [sliced(op, x, axis, start, size) for start in (0, size)]


def _as_rope(op: Patch, x: Value, cos: Table, sin: Table, width: int) -> Value | None:
    """The kernel reads only the first row of each table, whatever the position."""
    is_one_row = all(part.size == (part.shape or (0,))[-1] for part in (*sin.parts, *cos.parts))
    if not (is_one_row and x.rank == 4 and has_kernel(op, "ROPE", x)):
        return None
    tables = Table(sin.parts, (-sin.signs[0], sin.signs[1])), cos
    rows = [row for each in tables if (row := _stored(op, each, width)) and row.size == width]
    return op.ROPE(x, *(_one_row(op, row, width) for row in rows)) if len(rows) == 2 else None


def _one_row(op: Patch, table: Value, width: int) -> Value:
    shape = (1, 1, 1, width)
    if table.shape != shape and table.is_const:
        return stored_like(op, np.reshape(np.asarray(table.const), shape), table)
    return reshaped(op, table, shape)


PASSES = [
    Pass(
        "fuse_rope",
        "Turn a rotary embedding of one position into ROPE, and any other, also an interleaved "
        "one, into its shortest chain.",
        *(RotatedPairs, SwappedPairs, Rope, RopeBySlices),
    )
]
