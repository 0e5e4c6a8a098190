"""Other spellings for the operators that would end an XNNPACK partition inside a transformer."""

from __future__ import annotations

import math

from circlepass.analysis.slices import read_cut
from circlepass.ir import DType, Node, Shape, Value
from circlepass.ops import BINARY, broadcast
from circlepass.passes.attention.products import reshaped
from circlepass.rewrite import Pass, Patch, Rule, Stage
from circlepass.rewrite.patch import Context

_MAX_RANK = 4
"""Up to which every kernel broadcasts and slices."""
_MAX_PIECES = 4


class BroadcastOperand(Rule):
    """Arithmetic broadcasts by itself, without the copy."""

    roots = BINARY - {"ATAN2"}

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        shape = node.output.static_shape
        is_basic = node.op in ("ADD", "DIV", "MUL", "SUB")
        if shape is None or len(shape) > _MAX_RANK + is_basic:
            return None
        for side, operand in enumerate(node.inputs):
            copy, other = operand.made_by("BROADCAST_TO"), node.inputs[1 - side]
            if copy is None or operand.dtype is not DType.FLOAT32 or other is operand:
                continue
            narrow, wide = copy.inputs[0].static_shape, other.static_shape
            if narrow is not None and wide is not None and broadcast(narrow, wide) == shape:
                op.keep(operand)
                op.stop_at(*copy.inputs)
                return op.clone(node, [copy.inputs[0] if v is operand else v for v in node.inputs])
        return None


def _has_attention(context: Context) -> bool:
    return {"BATCH_MATMUL", "SOFTMAX"} <= {node.op for node in context.graph.nodes}


class InsideTransformer(Rule):
    stage = Stage.POLISH
    spends = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        floats = [value for value in node.inputs if value.dtype is DType.FLOAT32]
        is_fixed = all(v.size and (v.rank or 0) <= _MAX_RANK + 1 for v in (*floats, *node.outputs))
        if not floats or not is_fixed or node.output.dtype is not DType.FLOAT32:
            return None
        if any(value.producer is None or value.is_const for value in floats):
            return None
        if not any(result.users for result in node.outputs):
            return None
        return self.respell(op, node) if op.context.remembered(_has_attention) else None

    def respell(self, op: Patch, node: Node) -> Value | None:
        raise NotImplementedError


def _sliced(op: Patch, source: Value, begin: Shape, size: Shape, like: Value) -> Value:
    return reshaped(op, op.SLICE(source, begin, size), like.shape or ())


def _range(op: Patch, source: Value, axis: int, start: int, stop: int, like: Value) -> Value:
    shape = source.shape or ()
    begin = tuple(start if each == axis else 0 for each in range(len(shape)))
    return _sliced(op, source, begin, (*shape[:axis], stop - start, *shape[axis + 1 :]), like)


class PickedToken(InsideTransformer):
    """`x[:, 0]`, as a pooler takes the first token."""

    roots = ("STRIDED_SLICE",)

    def respell(self, op: Patch, node: Node) -> Value | None:
        source, (begins, ends, strides) = node.inputs[0], (v.ints for v in node.inputs[1:])
        shape, shrunk = source.shape or (), node.option("shrink_axis_mask")
        if not shrunk or begins is None or ends is None or set(strides or ()) != {1}:
            return None
        if any(map(node.option, ("ellipsis_mask", "new_axis_mask", "offset"))):
            return None
        if shrunk & node.option("begin_mask") or len(begins) > len(shape):
            return None
        ranges = [range(size) for size in shape]
        for axis, (begin, end) in enumerate(zip(begins, ends, strict=True)):
            if shrunk >> axis & 1:
                ranges[axis] = ranges[axis][begin : begin + 1 or None]
            else:
                from_start, to_end = (
                    node.option(f"{m}_mask") >> axis & 1 for m in ("begin", "end")
                )
                ranges[axis] = ranges[axis][None if from_start else begin : None if to_end else end]
        size = tuple(map(len, ranges))
        if math.prod(size) != node.output.size:
            return None
        return _sliced(op, source, tuple(each.start for each in ranges), size, node.output)


class GatheredRun(InsideTransformer):
    roots = ("GATHER",)

    def respell(self, op: Patch, node: Node) -> Value | None:
        source, indices = node.inputs[0], node.inputs[1].ints
        if not indices or not source.shape or node.option("batch_dims"):
            return None
        axis, start, stop = node.option("axis") % len(source.shape), indices[0], indices[-1] + 1
        if start < 0 or stop > source.shape[axis] or indices != tuple(range(start, stop)):
            return None
        return _range(op, source, axis, start, stop, node.output)


class UnevenPieces(InsideTransformer):
    """As queries, keys and values come out of one layer."""

    roots = ("SPLIT_V", "UNPACK")

    def respell(self, op: Patch, node: Node) -> None:
        cuts = [cut for result in node.outputs[:_MAX_PIECES] if (cut := read_cut(result))]
        if len(cuts) == len(node.outputs) > 1:
            op.stop_at(*node.inputs)
            for result, cut in zip(node.outputs, cuts, strict=True):
                op.replace(result, _range(op, cut.source, cut.axis, cut.start, cut.stop, result))


class Stacked(InsideTransformer):
    """As an interleaved rotary embedding puts its halves together."""

    roots = ("PACK",)

    def respell(self, op: Patch, node: Node) -> Value | None:
        shape = node.output.shape or ()
        if not 1 < len(node.inputs) <= _MAX_PIECES:
            return None
        axis = node.option("axis") % len(shape)
        piece = (*shape[:axis], 1, *shape[axis + 1 :])
        return op.CONCATENATION(*(op.RESHAPE(each, piece) for each in node.inputs), axis=axis)


PASSES = [
    Pass(
        "remove_broadcast_before_arithmetic",
        "Drop a BROADCAST_TO whose user broadcasts to the same shape anyway.",
        BroadcastOperand,
    ),
    Pass(
        "keep_transformer_in_xnnpack",
        "In a graph with attention, spell indexing and stacking with SLICE and CONCATENATION, "
        "which XNNPACK has.",
        *(PickedToken, GatheredRun, UnevenPieces, Stacked),
        default=("litert",),
    ),
]
