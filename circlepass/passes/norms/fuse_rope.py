"""Rotary position embeddings: x * cos + concat(-upper, lower) * sin, over the halves of x."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from circlepass.ir import DType, Node, Value
from circlepass.match import expand
from circlepass.passes.norms.halves import CUTS, half_of
from circlepass.rewrite import Pass, Patch, Rule, Stage
from circlepass.rewrite.norm_forms import has_kernel
from circlepass.rewrite.views import reshaped
from circlepass.rewrite.weights import stored_like

_SMALL_TABLE = 1 << 16
"""A table of so many elements may be stored a second time."""


class Product(NamedTuple):
    """sign * half * table, or sign * half."""

    half: Value
    sign: float
    table: Value | None


class Table(NamedTuple):
    """The factors of the two halves of the result: one value for both, or one for each."""

    parts: tuple[Value, ...]
    signs: tuple[float, float] = (1, 1)


@dataclass(frozen=True)
class Rotation:
    """`result` is x * cos + concat(upper, lower) * sin."""

    x: Value
    lower: Value
    upper: Value
    cos: Table
    sin: Table
    result: Node


def _products(value: Value) -> dict[bool, Product]:
    """`value` as a sum of products, by whether each reads the upper half. Empty if it is not."""
    formula = expand(value, lambda v: bool(v.made_by(*CUTS)) or (v.is_const and v.scalar != -1))
    found: dict[bool, Product] = {}
    for monomial, sign in formula.terms.items() if formula else ():
        tables = [atom for atom, _ in monomial if atom.is_const]
        others = [atom for atom, _ in monomial if not atom.is_const]
        half = half_of(others[0]) if len(others) == 1 else None
        is_plain = len(tables) < 2 and abs(sign) == 1 and all(power == 1 for _, power in monomial)
        if half is None or half.is_upper in found or not is_plain:
            return {}
        found[half.is_upper] = Product(others[0], sign, tables[0] if tables else None)
    return found


def _rotation(joint: Node) -> Rotation | None:
    first, second = map(_products, joint.inputs)
    if True not in first or False not in second:
        return None
    products = [*first.values(), *second.values()]
    x, *others = {half.whole for each in products if (half := half_of(each.half))}
    if others or x.shape != joint.output.shape:
        return None
    upper, lower = first[True], second[False]
    tables = [each.table for each in products if each.table]
    if len(tables) == 4:  # Each half is rotated on its own, and the two are joined last.
        shape = tables[0].shape or ()
        if any(t.shape != shape for t in tables) or shape[-1:] != (lower.half.shape or ())[-1:]:
            return None
        cos, sin = _table(first[False], second[True]), _table(upper, lower)
        return Rotation(x, lower.half, upper.half, cos, sin, joint)
    turned = joint.output.sole_user
    total = turned.output.sole_user if turned and turned.op == "MUL" else None
    if tables or len(products) > 2 or turned is None or total is None or total.op != "ADD":
        return None
    straight = _beside(total, turned.output).made_by("MUL")
    if straight is None or x not in straight.inputs or total.output.shape != x.shape:
        return None
    cos = Table((_beside(straight, x),))
    sin = Table((_beside(turned, joint.output),), (upper.sign, lower.sign))
    return Rotation(x, lower.half, upper.half, cos, sin, total)


def _table(*products: Product) -> Table:
    parts = tuple(each.table for each in products if each.table)
    return Table(parts, (products[0].sign, products[1].sign))


def _beside(node: Node, value: Value) -> Value:
    return node.inputs[node.inputs[0] is value]


def _stored(op: Patch, table: Table, width: int) -> Value | None:
    """`table` as one value with the signs in it. All the layers that shared it still do."""
    first = table.parts[0]
    if table == Table((first,)):
        return first
    known: Value | None = op.context.memory.get(table)
    if known is not None and known.users:
        return known
    if not first.is_const or (first.shape or ())[-1:] != (width // len(table.parts),):
        return None
    if (first.size or 0) > _SMALL_TABLE and not (len(table.parts) == 1 and _only_rotates(first)):
        return None
    numbers = np.concatenate([np.asarray(part.const) for part in table.parts], axis=-1)
    stored = stored_like(op, numbers * np.repeat(table.signs, width // 2), first)
    op.context.memory[table] = stored
    return stored


def _only_rotates(table: Value) -> bool:
    users = table.users
    return all(u.op == "MUL" and _beside(u, table).made_by("CONCATENATION") for u in users)


class Rope(Rule):
    roots = ("CONCATENATION",)
    stage = Stage.RECOGNISE
    shrinks = True
    grows = True  # Until the last layer has let go of the old table.

    def rewrite(self, op: Patch, node: Node) -> None:
        shape = node.output.shape
        if len(node.inputs) != 2 or not shape or node.output.dtype is not DType.FLOAT32:
            return
        rotation = _rotation(node) if node.option("axis") in (-1, len(shape) - 1) else None
        if rotation is None:
            return
        result = self._as_rope(op, rotation, shape[-1]) or self._as_chain(op, rotation, shape[-1])
        if result is not None:
            op.replace(rotation.result.output, op.activated(result, rotation.result))

    def _as_rope(self, op: Patch, rotation: Rotation, width: int) -> Value | None:
        """The kernel reads only the first row of each table, whatever the position."""
        parts, signs = rotation.sin
        rows = [(*(part.shape or (0,))[:-1], 1) for part in (*parts, *rotation.cos.parts)]
        is_one_row = all(set(each) == {1} for each in rows)
        if not (is_one_row and rotation.x.rank == 4 and has_kernel(op, "ROPE", rotation.x)):
            return None
        tables = [
            _stored(op, t, width) for t in (Table(parts, (-signs[0], signs[1])), rotation.cos)
        ]
        usable = [each for each in tables if each is not None and each.size == width]
        if len(usable) < 2:
            return None
        return op.ROPE(rotation.x, *(_one_row(op, each, width) for each in usable))

    def _as_chain(self, op: Patch, rotation: Rotation, width: int) -> Value | None:
        x = rotation.x
        cos, sin = _stored(op, rotation.cos, width), _stored(op, rotation.sin, width)
        if cos is None or (sin is None and len(rotation.sin.parts) > 1):
            return None
        turned, axis = self.halves(op, rotation, width)[::-1], (x.rank or 0) - 1
        if sin is None:
            sin, signs = rotation.sin.parts[0], rotation.sin.signs
            turned = [v if sign > 0 else op.NEG(v) for v, sign in zip(turned, signs, strict=True)]
        return op.ADD(op.MUL(x, cos), op.MUL(op.CONCATENATION(*turned, axis=axis), sin))

    def halves(self, op: Patch, rotation: Rotation, width: int) -> list[Value]:
        if rotation.lower.producer is rotation.upper.producer:
            return [rotation.lower, rotation.upper]
        return op.node("SPLIT", [(rotation.x.rank or 0) - 1, rotation.x], {"num_splits": 2}).outputs


class RopeBySlices(Rope):
    """One operator more, for where the pieces of a SPLIT may not be joined again."""

    def halves(self, op: Patch, rotation: Rotation, width: int) -> list[Value]:
        outer, half = (rotation.x.rank or 0) - 1, width // 2
        return [op.SLICE(rotation.x, [0] * outer + [n], [-1] * outer + [half]) for n in (0, half)]


def _one_row(op: Patch, table: Value, width: int) -> Value:
    shape = (1, 1, 1, width)
    if table.shape != shape and table.is_const:
        return stored_like(op, np.reshape(np.asarray(table.const), shape), table)
    return reshaped(op, table, shape)


PASSES = [
    Pass(
        "fuse_rope",
        "Turn a rotary embedding of one position into ROPE, and any other into its shortest chain.",
        Rope,
        RopeBySlices,
    )
]
