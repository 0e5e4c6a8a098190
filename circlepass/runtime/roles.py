"""Infers which values an input can take from what the graph does with it, not from its name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from circlepass.ir import DYNAMIC, Node, Value
from circlepass.ops import (
    ELEMENTWISE,
    LAYERS,
    MEASURES,
    MOVEMENT,
    ShapeError,
    axis_sources,
    data,
    data_inputs,
    data_position,
    names,
)

SENTINEL = 2000.0
"""A constant past this may stand for infinity, as a mask's fill does."""
LOOKUPS = {"GATHER": (0, 1), "GATHER_ND": (0, 1), "EMBEDDING_LOOKUP": (1, 0)}
"""The positions of the table and of the indices among each lookup's inputs."""

_TAKE_ANY_INTEGER = ELEMENTWISE | names("FLOOR_DIV FLOOR_MOD SELECT") | LOOKUPS.keys()
_NEAR = 64


def is_mask(value: Value) -> bool:
    """Whether it, or its distance from 1, is multiplied by a fill. Other numbers would overflow."""

    def following(node: Node, each: Value) -> list[Value]:
        is_shift = node.op in ("ADD", "SUB") and any(abs(v.scalar or 0) == 1 for v in node.inputs)
        return node.outputs if is_shift or node.op == "CAST" or _moves(node, each) else []

    for node, each in _uses(value, following):
        factors = [other.scalar or 0 for other in node.inputs] if node.op == "MUL" else []
        if any(f <= -SENTINEL or (f >= SENTINEL and each.made_by("ADD", "SUB")) for f in factors):
            return not value.is_quantized
    return False


def is_size(value: Value) -> bool:
    """Whether it has a part in a size, an axis or a loop's count, which must stay small."""
    for node, each in _uses(value, _computed_from):
        is_integer = not each.dtype.is_float and not each.is_quantized
        is_data = node.op in _TAKE_ANY_INTEGER or each in data_inputs(node)
        if node.op == "WHILE":
            if _steers(node, each):
                return True
        elif node.op == "RANGE" or (is_integer and (node.subgraphs or not is_data)):
            return True
    return False


def _steers(loop: Node, operand: Value) -> bool:
    """Whether it reaches the loop's condition or a size in its body, after any number of turns."""
    body, condition = loop.option("body_subgraph"), loop.option("cond_subgraph")
    places = [n for n, each in enumerate(loop.inputs) if each is operand]
    for n in places:
        if condition.inputs[n].users or condition.inputs[n].is_output or is_size(body.inputs[n]):
            return True
        reached = {v for node, _ in _uses(body.inputs[n], _computed_from) for v in node.outputs}
        reached.add(body.inputs[n])
        places += [m for m, each in enumerate(body.outputs) if each in reached and m not in places]
    return False


def _computed_from(node: Node, _: Value) -> list[Value]:
    return [] if node.op in MEASURES else node.outputs


def fixed_depth(value: Value) -> int | None:
    """The size that a layer's weights ask of its last axis, which a file may declare dynamic."""

    def following(node: Node, each: Value) -> list[Value]:
        with suppress(ShapeError):
            last = ((axis_sources(node) if node.outputs else None) or [None])[-1] or {}
            if last.get(node.inputs.index(each)) == (each.rank or 0) - 1:
                return node.outputs
        return []

    for count, (node, each) in enumerate(_uses(value, following)):
        if node.op in LAYERS and node.op.startswith(("FULLY", "CONV_2D")) and data(node) is each:
            depth = (node.inputs[1].shape or (DYNAMIC,))[-1]
            return None if depth == DYNAMIC else depth
        if count > _NEAR:
            break
    return None


def rows_indexed(value: Value) -> int | None:
    """The size of the smallest table that `value` is looked up in."""
    sizes = (_table_size(node, each) for node, each in _uses(value, _carried_on))
    return min((size for size in sizes if size and size > 0), default=None)


def _uses(
    value: Value, following: Callable[[Node, Value], Iterable[Value]]
) -> Iterator[tuple[Node, Value]]:
    """Each reader of `value`, and of the values that follow from it, with the one that it reads."""
    pending, reached = [value], {value}
    for each in pending:
        for node in each.users:
            yield node, each
            fresh = [v for v in following(node, each) if v not in reached]
            reached.update(fresh)
            pending += fresh


def _moves(node: Node, value: Value) -> bool:
    return node.op in MOVEMENT and (
        node.op in ("PACK", "CONCATENATION") or node.input(data_position(node.op)) is value
    )


def _table_size(node: Node, indices: Value) -> int | None:
    places = LOOKUPS.get(node.op)
    if places is None or node.input(places[1]) is not indices:
        return None
    shape, axis = node.input(places[0]).dims, node.option("axis")
    if node.op == "GATHER_ND":
        return min(shape[: (indices.shape or (1,))[-1]], default=None)
    return shape[axis] if -len(shape) <= axis < len(shape) else None


def _carried_on(node: Node, value: Value) -> list[Value]:
    """The values that may still hold the ids in `value`."""
    if node.subgraphs:
        places = [n - (node.op == "IF") for n, each in enumerate(node.inputs) if each is value]
        return [g.inputs[n] for g in node.subgraphs for n in places if 0 <= n < len(g.inputs)]
    guards = node.op in ("ADD", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SELECT", "SELECT_V2")
    keeps = node.op == "CAST" or (guards and not value.dtype.is_float)
    return node.outputs if _moves(node, value) or keeps else []
