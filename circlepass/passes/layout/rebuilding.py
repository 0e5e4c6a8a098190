"""The operators that can work in another layout, and how each is written there."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from circlepass.ir import DType, Node, Value
from circlepass.ops import (
    REDUCTIONS,
    Axes,
    Builder,
    Operand,
    ShapeError,
    data_inputs,
    entry_of,
    having,
    names,
)
from circlepass.passes.layout.layouts import NewLayout, stored

MOVABLE: dict[str, Axes] = {
    op: axes
    for op in having("axes") - having("keeps_layout")
    if (axes := entry_of(op).axes) and axes.fixed in ((), (-1,)) and not axes.channels
}

_MOVED_TYPES = frozenset(DType[name] for name in names("BOOL FLOAT32 INT8 INT16 INT32 INT64 UINT8"))


def has_plain_type(value: Value) -> bool:
    """Whether movers have kernels for it, and no axis of it has a meaning for its quantization."""
    quantization = value.quantization
    is_uniform = quantization is None or (not quantization.details and quantization.scale.size <= 1)
    return is_uniform and value.dtype in _MOVED_TYPES and not value.is_variable


def keeps_numbers(moved: Value) -> bool:
    """Whether the operator that computes `moved` leaves the numbers of its input as they are."""
    assert moved.producer is not None
    return moved.producer.inputs[0].quantization == moved.quantization and has_plain_type(moved)


def fits(node: Node, layout: NewLayout) -> bool:
    """Whether `rebuild` can write `node` in `layout`."""
    data = data_inputs(node)
    if node.op not in MOVABLE or all(map(stored, data)):
        return False
    for value in (*data, *node.outputs):
        held = stored(value)
        if layout.shape_of(value) is None or not has_plain_type(value) or value.opaque:
            return False
        if held and (held.array is None or (held.quantization and not has_plain_type(held))):
            return False
    axes = MOVABLE[node.op]
    if axes.fixed:
        return layout.keeps_last_axis(node.output)
    if not (axes.option or axes.per_axis or axes.input is not None):
        return is_axis_blind(node) or not layout.copied(node.output)
    along = axes.along(node, layout.old_rank)
    if along is None:
        return False
    if node.op in REDUCTIONS:
        return bool(
            node.option("keep_dims") and is_axis_blind(node) and _reduced_axes(node, layout)
        )
    if not layout.origins or not data[0].rank == node.output.rank == layout.old_rank:
        return False
    return bool(axes.per_axis) or along.issubset(layout.origins)


def is_axis_blind(node: Node) -> bool:
    """Whether it gives the same numbers wherever the elements lie."""
    return node.output.dtype is DType.FLOAT32 or not entry_of(node.op).rounds_by_place


def moved_constant(op: Builder, value: Value, layout: NewLayout) -> Value:
    held = stored(value)
    assert held is not None
    return layout.constant(held) if held is value else op.DEQUANTIZE(layout.constant(held))


def rebuild(
    op: Builder, node: Node, layout: NewLayout, moved: Callable[[Value], Value]
) -> list[Value]:
    """`node` in `layout`, where `moved` gives its operands there."""
    data = data_inputs(node)
    inputs: list[Operand] = [moved(value) if value in data else value for value in node.inputs]
    axes, options, origins = MOVABLE[node.op], dict(node.options), layout.origins or ()
    # Axes are renumbered in new constants, since other operators may share the old ones.
    if node.op in REDUCTIONS:
        inputs[1] = _reduced_axes(node, layout)
    elif axes.input is not None:
        listed = np.asarray(node.inputs[axes.input].const)
        inputs[axes.input] = np.vectorize(origins.index, [listed.dtype])(listed % layout.old_rank)
    if axes.option:
        options[axes.option] = origins.index(node.option(axes.option) % layout.old_rank)
    for place, neutral in axes.per_axis.items():
        rows = np.asarray(node.inputs[place].const)
        spare = np.full(rows.shape[1:], neutral, rows.dtype)
        inputs[place] = np.stack([spare if axis is None else rows[axis] for axis in origins])
    like = [Value(v.dtype, layout.shape_of(v), None, v.quantization) for v in node.outputs]
    new = op.node(node.op, inputs, options, like)
    new.custom_options = node.custom_options
    if any(a.rank != b.rank for a, b in zip(new.outputs, like, strict=True)):
        raise ShapeError(f"{node.kind} would lose an axis")
    return new.outputs


def _reduced_axes(node: Node, layout: NewLayout) -> list[int]:
    before, after = (layout.shape_of(value) or () for value in (node.inputs[0], node.output))
    return [axis for axis, size in enumerate(after) if size == 1 and before[axis] != 1]
