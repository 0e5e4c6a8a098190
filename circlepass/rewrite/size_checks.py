"""Operators that change nothing, and fail unless an input has its declared sizes."""

from __future__ import annotations

from collections.abc import Sequence

from circlepass.ir import DYNAMIC, DType, Graph, Node, Value
from circlepass.ops import Builder
from circlepass.rewrite.surgery import Namer
from circlepass.targets.target import Target

SIZE_CHECK = "refuse_other_sizes"
"""The rewrite's name in the report, and the start of its tensors' names."""

_GPU_RANK = 4
_SPLIT_TYPES = (DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64)
_EXACT_IN_FLOAT32 = (DType.BOOL, DType.FLOAT16)


def is_size_check(node: Node) -> bool:
    return any((value.name or "").startswith(f"{SIZE_CHECK}/") for value in node.outputs)


def can_check_size(value: Value) -> bool:
    return value.dtype in _SPLIT_TYPES or value.dtype in _EXACT_IN_FLOAT32


def runs_check(target: Target, value: Value, axis: int) -> bool:
    """Whether `target` supports the operators that check this axis of `value`."""
    can_split = target.has("SPLIT_V")
    if not (can_check_size(value) and (can_split or value.size)):
        return False
    _checked(op := Builder(), value, [axis], is_all=False, can_split=can_split)
    return not any(map(target.unsupported, op.nodes))


def is_checked_everywhere(value: Value) -> bool:
    """Whether the GPU delegates take a check of single axes, so that a whole model stays whole."""
    return value.dtype in (DType.FLOAT32, DType.INT8, DType.UINT8)


def add_size_check(
    graph: Graph, value: Value, axes: Sequence[int], is_all: bool = False, can_split: bool = True
) -> None:
    """Make `graph` fail unless its input `value` has the declared sizes along `axes`.

    With `is_all`, its other axes may be held to their declared sizes too. Without `can_split`,
    the runtime has no SPLIT_V, and they always are.
    """
    cast = value.sole_user
    if value.dtype is DType.INT64 and cast and cast.op == "CAST" and cast.output.users:
        value = cast.output if can_check_size(cast.output) else value  # The GPU starts there.
    op, namer = Builder(), Namer(graph)
    shape, view = value.dims, None
    if is_all and len(shape) == _GPU_RANK + 1 and 1 in shape and DYNAMIC not in shape:
        # Only the SQUEEZE stays on the CPU. The view back is no check, and merges with its readers.
        image = op.SQUEEZE(value, squeeze_dims=(shape.index(1),))
        view = op.RESHAPE(_checked(op, image, range(_GPU_RANK), is_all, can_split), shape)
    graph.redirect(value, view or _checked(op, value, axes, is_all, can_split))
    for node in op.nodes:
        graph.add(node, -1)
        stem = "checked" if node.output is view else SIZE_CHECK
        for each in (*node.inputs[1:], *node.outputs):
            namer.name(each, f"{stem}/{node.kind.lower()}")


def _checked(op: Builder, x: Value, axes: Sequence[int], is_all: bool, can_split: bool) -> Value:
    shape = x.dims
    if len(shape) == 1:
        return op.RESHAPE(x, shape)
    if x.dtype in _EXACT_IN_FLOAT32:
        wide = _checked(op, op.CAST(x, like=Value(DType.FLOAT32, shape)), axes, is_all, can_split)
        return op.CAST(wide, like=Value(x.dtype, shape))
    splits_on_gpu = x.dtype not in (DType.INT16, DType.INT32)
    if not can_split or (is_all and not splits_on_gpu and DYNAMIC not in shape):
        # With as many elements, any other shape fails to broadcast or grows.
        return op.RESHAPE(op.MAXIMUM(x, op.RESHAPE(x, shape), like=x), shape)
    for axis in axes:
        # The GPU delegates drop a split into one piece.
        x = op.SPLIT_V(x, [shape[axis]], axis, num_splits=1)
    return x
