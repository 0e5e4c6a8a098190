"""The operators that can work in another layout, and how each is written there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from circlepass.graph import Builder, DType, Node, Operand, Value
from circlepass.graph.operators import BINARY, COMPARISONS, REDUCTIONS, UNARY, data_position, names
from circlepass.graph.shapes import ShapeError
from circlepass.passes.layout.layouts import Layout, Transposed, stored

ELEMENTWISE = UNARY | BINARY | COMPARISONS | names("CAST DEQUANTIZE QUANTIZE SELECT_V2")
_ALONG_LAST_AXIS = names("LOG_SOFTMAX SOFTMAX")
_PADS = names("MIRROR_PAD PAD PADV2")
_ALONG_ANY_AXIS = _PADS | names("CONCATENATION SLICE SPLIT SPLIT_V")

MOVABLE = {"RESHAPE": ELEMENTWISE | _ALONG_LAST_AXIS | REDUCTIONS}
"""By the kind of mover."""
MOVABLE["TRANSPOSE"] = MOVABLE["RESHAPE"] | _ALONG_ANY_AXIS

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


def fits(node: Node, layout: Layout) -> bool:
    """Whether `rebuild` can write `node` in `layout`."""
    data = operands(node)
    if node.op not in MOVABLE[layout.mover] or all(map(stored, data)):
        return False
    for value in (*data, *node.outputs):
        held = stored(value)
        if layout.shape_of(value) is None or not has_plain_type(value) or value.opaque:
            return False
        if held and (held.array is None or (held.quantization and not has_plain_type(held))):
            return False
    if node.op in _ALONG_LAST_AXIS:
        return layout.keeps_last_axis(node.output)
    if node.op in ELEMENTWISE or node.op == "CONCATENATION":
        return True
    settings = node.inputs[1:2] if node.op in _PADS else [v for v in node.inputs if v not in data]
    if any(value.ints is None for value in settings):
        return False
    return node.op not in REDUCTIONS or (
        node.option("keep_dims") and is_axis_blind(node) and bool(_reduced_axes(node, layout))
    )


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
        assert isinstance(layout, Transposed)
        _renumber(node, layout.axes, inputs, options)
    like = [Value(v.dtype, layout.shape_of(v), None, v.quantization) for v in node.outputs]
    new = op.node(node.op, inputs, options, like)
    new.custom_options = node.custom_options
    if any(a.rank != b.rank for a, b in zip(new.outputs, like, strict=True)):
        raise ShapeError(f"{node.kind} would lose an axis")
    return new.outputs


def _reduced_axes(node: Node, layout: Layout) -> list[int]:
    before, after = (layout.shape_of(value) or () for value in (node.inputs[0], node.output))
    return [axis for axis, size in enumerate(after) if size == 1 and before[axis] != 1]


def _renumber(
    node: Node, axes: Sequence[int], inputs: list[Operand], options: dict[str, Any]
) -> None:
    """Always in new constants, since other operators may share the old ones."""
    if node.op == "CONCATENATION":
        options["axis"] = axes.index(node.option("axis") % len(axes))
    elif node.op in ("SPLIT", "SPLIT_V"):
        place = 0 if node.op == "SPLIT" else 2
        inputs[place] = axes.index((node.inputs[place].ints or (0,))[0] % len(axes))
    else:
        for place in (1,) if node.op in _PADS else (1, 2):
            by_axis = node.inputs[place].const
            assert by_axis is not None
            inputs[place] = by_axis[list(axes)]
