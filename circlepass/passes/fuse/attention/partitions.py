"""Rewrites the operators that would end an XNNPACK partition inside a transformer."""

from __future__ import annotations

from circlepass.analysis.slices import read_block
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import DType
from circlepass.match.expressions import anything
from circlepass.ops import BINARY, broadcast
from circlepass.passes.common.views import reshaped
from circlepass.passes.fuse.attention.sharing import built_once
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, constant, ops, require, shared
from circlepass.rewrite import Numbers, Pass, Rule, Stage
from circlepass.rewrite.patch import Context

_MAX_RANK = 4
"""Every kernel broadcasts and slices up to this rank."""
_MAX_PIECES = 4
_ALL_TRUE = anything.where(lambda value: value.scalar == 1)


class BroadcastOperand(Pattern):
    """Arithmetic broadcasts by itself, without the copy."""

    stage = Stage.SIMPLIFY

    def pattern(self, narrow: Expr, other: Expr) -> Expr:
        copy = shared(ops.BROADCAST_TO(narrow.where(dtype="float32"), anything).named("copy"))
        arithmetic = ops(*BINARY - {"ATAN2"})
        return arithmetic(copy, other) | arithmetic(other, copy)

    def replacement(self, op: Patch, copy: Node, narrow: Value, other: Value) -> Value | None:
        node, first, second = op.root, narrow.static_shape, other.static_shape
        if first is None or second is None or other is copy.output:
            return None
        if (shape := broadcast(first, second)) != node.output.shape:
            return None
        limit = _MAX_RANK + (node.op in ("ADD", "DIV", "MUL", "SUB"))
        require(len(shape) <= limit, f"{node.op} broadcasts only up to rank {limit}")
        return op.clone(node, [narrow if each is copy.output else each for each in node.inputs])


class BroadcastMask(Pattern):
    """A mask is chosen at the size of its condition, and the arithmetic broadcasts it."""

    stage = Stage.SIMPLIFY
    numbers = Numbers.EXACT

    def pattern(self, keep: Expr, on: Expr, off: Expr, other: Expr) -> Expr:
        spread = ops.BROADCAST_TO(keep, anything) | ops.LOGICAL_AND(keep, _ALL_TRUE)
        select = ops.SELECT_V2(shared(spread), _number(on), _number(off)).named("select")
        return ops("ADD", "MUL")(other.where(dtype="float32"), shared(select))

    def replacement(
        self, op: Patch, select: Node, keep: Value, on: Value, off: Value, other: Value
    ) -> Value | None:
        node, narrow, whole = op.root, keep.static_shape, other.static_shape
        if narrow is None or whole is None or other is select.output or len(whole) > _MAX_RANK:
            return None
        if len(narrow) > len(whole) or whole != node.output.shape:
            return None
        mask = built_once(op, "SELECT_V2", keep, on, off)
        return op.clone(node, [mask if each is select.output else each for each in node.inputs])


def _number(value: Expr) -> Expr:
    return constant(value).where(size=1, dtype="float32")


def _has_attention(context: Context) -> bool:
    return {"BATCH_MATMUL", "SOFTMAX"} <= {node.op for node in context.graph.nodes}


class InsideTransformer(Rule):
    stage = Stage.POLISH

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        floats = [value for value in node.inputs if value.dtype is DType.FLOAT32]
        is_fixed = all(v.size and (v.rank or 0) <= _MAX_RANK + 1 for v in (*floats, *node.outputs))
        if not floats or not is_fixed or node.output.dtype is not DType.FLOAT32:
            return None
        if any(value.producer is None or value.is_const for value in floats):
            return None
        if not any(result.users for result in node.outputs):
            return None
        return self.lower(op, node) if op.context.remembered(_has_attention) else None

    def lower(self, op: Patch, node: Node) -> Value | None:
        raise NotImplementedError


class Indexed(InsideTransformer):
    """Slices as a pooler takes `x[:, 0]`, or as queries, keys and values leave one layer."""

    roots = ("GATHER", "SPLIT_V", "STRIDED_SLICE", "UNPACK")

    def lower(self, op: Patch, node: Node) -> None:
        is_picked = node.op == "GATHER" or node.option("shrink_axis_mask")
        if not is_picked and not 1 < len(node.outputs) <= _MAX_PIECES:
            return
        blocks = [block for result in node.outputs if (block := read_block(result))]
        if len(blocks) == len(node.outputs):
            op.stop_at(*node.inputs)
            for result, block in zip(node.outputs, blocks, strict=True):
                piece = op.SLICE(block.source, block.begin, block.size)
                op.replace(result, reshaped(op, piece, result.shape))


class Stacked(InsideTransformer):
    """Concatenates what a PACK stacks, as an interleaved rotary embedding does its halves."""

    roots = ("PACK",)

    def lower(self, op: Patch, node: Node) -> Value | None:
        shape = node.output.dims
        if not 1 < len(node.inputs) <= _MAX_PIECES:
            return None
        axis = node.option("axis") % len(shape)
        piece = (*shape[:axis], 1, *shape[axis + 1 :])
        return op.CONCATENATION(*(op.RESHAPE(each, piece) for each in node.inputs), axis=axis)


class ExpandedInput(Pattern):
    """XNNPACK has no EXPAND_DIMS, which splits nothing if it comes first. A speech model turns its
    input, and then makes an image of it at a length that no RESHAPE can name."""

    stage = Stage.POLISH

    def pattern(self, x: Expr, order: Expr, axis: Expr) -> Expr:
        source = x.where(lambda value: value.is_input, dtype="float32")
        return ops.EXPAND_DIMS(ops.TRANSPOSE(source, constant(order)), constant(axis))

    def replacement(self, op: Patch, x: Value, order: Value, axis: Value) -> Value | None:
        old = op.root.output
        if can_reshape_to(old.shape) or not old.rank or old.rank > _MAX_RANK or not old.users:
            return None
        if not (order.ints and axis.ints and op.context.remembered(_has_attention)):
            return None
        place = axis.ints[0] % old.rank
        axes = [each % (old.rank - 1) for each in order.ints]
        axes = [each + (each >= place) for each in axes]
        return op.TRANSPOSE(op.EXPAND_DIMS(x, place), [*axes[:place], place, *axes[place:]])


PASSES = [
    Pass(
        "remove_broadcast_before_arithmetic",
        "Drop a BROADCAST_TO whose user broadcasts to the same shape anyway.",
        *(BroadcastOperand, BroadcastMask),
    ),
    Pass(
        "keep_transformer_in_xnnpack",
        "Around attention, index and stack with SLICE and CONCATENATION, which XNNPACK has.",
        *(Indexed, Stacked, ExpandedInput),
    ),
]
