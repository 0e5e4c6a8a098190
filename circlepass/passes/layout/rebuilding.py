"""The operators that can work in another layout, and how each is written there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from circlepass.ir import DType, Node, Value
from circlepass.ops import (
    BINARY,
    COMPARISONS,
    REDUCTIONS,
    UNARY,
    Builder,
    Operand,
    ShapeError,
    data_position,
    names,
)
from circlepass.passes.layout.layouts import Layout, stored

ELEMENTWISE = UNARY | BINARY | COMPARISONS | names("CAST DEQUANTIZE QUANTIZE SELECT_V2")
_ALONG_LAST_AXIS = names("LOG_SOFTMAX SOFTMAX")
_PADS = names("MIRROR_PAD PAD PADV2")
_CUTS = {"CONCATENATION": None, "SPLIT": 0, "SPLIT_V": 2}
"""They work along one axis: the input that names it, or None for an option."""
_ALONG_ANY_AXIS = _PADS.union(_CUTS, ["SLICE"])

MOVABLE = ELEMENTWISE | REDUCTIONS | _ALONG_LAST_AXIS | _ALONG_ANY_AXIS

_MOVED_TYPES = frozenset(DType[name] for name in names("BOOL FLOAT32 INT8 INT16 INT32 INT64 UINT8"))


def operands(node: Node) -> list[Value]:
    """The inputs that are data, and not axes or sizes."""
    if node.op in ELEMENTWISE or node.op == "CONCATENATION":
        return node.inputs
    return [node.inputs[data_position(node.op)]]


def has_plain_type(value: Value) -> bool:
    """Whether movers have kernels for it, and no axis of it has a meaning for its quantization."""
    quantization = value.quantization
    is_uniform = quantization is None or (not quantization.details and quantization.scale.size <= 1)
    return is_uniform and value.dtype in _MOVED_TYPES and not value.is_variable


def keeps_numbers(moved: Value) -> bool:
    """Whether the operator that computes `moved` leaves the numbers of its input as they are."""
    assert moved.producer is not None
    return moved.producer.inputs[0].quantization == moved.quantization and has_plain_type(moved)


def fits(node: Node, layout: Layout) -> bool:
    """Whether `rebuild` can write `node` in `layout`."""
    data = operands(node)
    if node.op not in MOVABLE or all(map(stored, data)):
        return False
    for value in (*data, *node.outputs):
        held = stored(value)
        if layout.shape_of(value) is None or not has_plain_type(value) or value.opaque:
            return False
        if held and (held.array is None or (held.quantization and not has_plain_type(held))):
            return False
    if node.op in _ALONG_LAST_AXIS:
        return layout.keeps_last_axis(node.output)
    if node.op in ELEMENTWISE:
        # QUANTIZE rounds differently in its vector loop and in the rest, so places matter.
        return node.op != "QUANTIZE" or not layout.copied(node.output)
    settings = node.inputs[1:2] if node.op in _PADS else [v for v in node.inputs if v not in data]
    if any(value.ints is None for value in settings):
        return False
    if node.op in REDUCTIONS:
        return bool(
            node.option("keep_dims") and is_axis_blind(node) and _reduced_axes(node, layout)
        )
    if not layout.origins or node.output.rank != layout.old_rank:
        return False
    return node.op not in _CUTS or _cut_axis(node) in layout.origins


def is_axis_blind(reduction: Node) -> bool:
    """Integer kernels round in different ways, depending on the axes that they reduce."""
    return reduction.output.dtype is DType.FLOAT32 or reduction.op not in (
        "MEAN",
        "REDUCE_PROD",
        "SUM",
    )


def moved_constant(op: Builder, value: Value, layout: Layout) -> Value:
    held = stored(value)
    assert held is not None
    return layout.constant(held) if held is value else op.DEQUANTIZE(layout.constant(held))


def rebuild(op: Builder, node: Node, layout: Layout, twin: Callable[[Value], Value]) -> list[Value]:
    """`node` in `layout`, where `twin` gives its operands."""
    data = operands(node)
    inputs: list[Operand] = [twin(value) if value in data else value for value in node.inputs]
    options = dict(node.options)
    if node.op in REDUCTIONS:
        inputs[1] = _reduced_axes(node, layout)
    elif node.op in _ALONG_ANY_AXIS:
        _renumber(node, layout.origins or (), inputs, options)
    like = [Value(v.dtype, layout.shape_of(v), None, v.quantization) for v in node.outputs]
    new = op.node(node.op, inputs, options, like)
    new.custom_options = node.custom_options
    if any(a.rank != b.rank for a, b in zip(new.outputs, like, strict=True)):
        raise ShapeError(f"{node.kind} would lose an axis")
    return new.outputs


def _reduced_axes(node: Node, layout: Layout) -> list[int]:
    before, after = (layout.shape_of(value) or () for value in (node.inputs[0], node.output))
    return [axis for axis, size in enumerate(after) if size == 1 and before[axis] != 1]


def _cut_axis(node: Node) -> int:
    place = _CUTS[node.op]
    axis: int = node.option("axis") if place is None else (node.inputs[place].ints or (0,))[0]
    return axis % (node.output.rank or 1)


def _renumber(
    node: Node, origins: Sequence[int | None], inputs: list[Operand], options: dict[str, Any]
) -> None:
    """Always in new constants, since other operators may share the old ones."""
    if node.op not in _CUTS:
        for place, neutral in {1: 0, 2: 1}.items() if node.op == "SLICE" else [(1, 0)]:
            rows = np.asarray(node.inputs[place].const)
            spare = np.full(rows.shape[1:], neutral, rows.dtype)
            inputs[place] = np.stack([spare if axis is None else rows[axis] for axis in origins])
    elif (where := _CUTS[node.op]) is None:
        options["axis"] = origins.index(_cut_axis(node))
    else:
        inputs[where] = origins.index(_cut_axis(node))
