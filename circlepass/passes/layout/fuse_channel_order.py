"""A TRANSPOSE that reorders channels moves into the weights that make or read them."""

from __future__ import annotations

import numpy as np

from circlepass.analysis.axes import MOVERS, Order, joined, order_after
from circlepass.analysis.symbols import Symbols, plain_shape
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import DYNAMIC, Array, Node, Value
from circlepass.ops import UNARY, Loop, data_position, indexing_map, names
from circlepass.passes.layout.rebuilding import has_plain_type, is_axis_blind, keeps_numbers
from circlepass.passes.layout.remove_unnecessary_transpose import chain_to, gathering
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage
from circlepass.rewrite.weights import can_reorder, reordered

_DENSE = names("CONV_2D FULLY_CONNECTED TRANSPOSE_CONV")
_MAX_STEPS = 8


class _Reordering(Rule):
    roots = MOVERS
    stage = Stage.POLISH
    numbers = Numbers.QUANTIZED

    def rewrite(self, op: Patch, node: Node) -> None:
        chain = chain_to(node)
        x, follower = chain[0].inputs[0], node.output.sole_user
        if (follower and follower.op in MOVERS) or all(each.op == "RESHAPE" for each in chain):
            return
        if not x.shape or x.shape[-1] == DYNAMIC or not all(keeps_numbers(n.output) for n in chain):
            return
        # A RESHAPE to fixed sizes settles the order, whatever sizes its input has.
        is_settled = chain[0].op == "RESHAPE" and bool(chain[0].output.size)
        order = order_after(chain[is_settled:], Symbols())
        if order and (split := _with_channels_in_order(order, x.shape[-1])):
            op.stop_at(*(value for each in chain for value in each.inputs[1:]))
            self.reorder(op, x, node.output, *split)

    def reorder(self, op: Patch, x: Value, old: Value, channels: Array, rest: Order) -> None:
        """`old` is `x[..., channels]`, read in the order `rest`."""
        raise NotImplementedError


def _with_channels_in_order(order: Order, count: int) -> tuple[Array, Order] | None:
    """The channels as `order` meets them, and what is left of it once they are stored so.

    None unless that has fewer loops.
    """
    loops: Order = []
    for size, stride in order:
        if stride < count < size * stride:
            if count % stride or size * stride % count:
                return None
            loops += [Loop(size * stride // count, count), Loop(count // stride, stride)]
        else:
            loops.append(Loop(size, stride))
    channels, rest = np.zeros(1, np.int64), []
    for size, stride in loops:
        if stride < count:
            channels = np.add.outer(channels, stride * np.arange(size)).reshape(-1)
            stride = count // channels.size
        rest.append(Loop(size, stride))
    rest = joined(rest)
    return (channels, rest) if channels.size == count and len(rest) < len(order) else None


class IntoWriter(_Reordering):
    """The layer above takes the order. A pixel shuffle then moves whole runs of channels."""

    def reorder(self, op: Patch, x: Value, old: Value, channels: Array, rest: Order) -> None:
        shape, axes = gathering(rest)
        if not can_reshape_to(plain_shape(shape)) or not can_reshape_to(old.shape):
            return
        if new := _written(op, x, channels, _MAX_STEPS):
            if len(rest) > 1:
                new = op.TRANSPOSE(op.RESHAPE(new, plain_shape(shape)), axes)
            op.replace(old, op.RESHAPE(new, old.shape, like=old))


def _written(op: Patch, x: Value, channels: Array, steps: int) -> Value | None:
    """`x[..., channels]`, from the layer that computes `x`."""
    node = x.producer
    if node is None or not x.sole_user or not steps or not has_plain_type(x) or node.is_custom:
        return None
    if node.op in UNARY and is_axis_blind(node):
        source = _written(op, node.inputs[0], channels, steps - 1)
        return source and op.clone(node, [source], like=x)
    if not _is_dense(node):
        return None
    inputs = list(node.inputs)
    for place, axis in ((1, 0), (3 if node.op == "TRANSPOSE_CONV" else 2, -1)):
        if constant := node.input(place):
            if not can_reorder(constant, axis, channels.size):
                return None
            inputs[place] = reordered(op, constant, channels, axis)
    op.take_activation(node)
    return op.clone(node, inputs, like=x)


def _is_dense(node: Node) -> bool:
    """Whether it is a layer in which each channel of the result reads all of the input's."""
    if node.op not in _DENSE or len(node.outputs) > 1 or node.option("weights_format"):
        return False
    given, taken = (node.inputs[n].shape for n in (data_position(node.op), 1))
    return bool(given and taken and given[-1] == taken[-1] != DYNAMIC)


class IntoReaders(_Reordering):
    """The layers below take the order, as where a stage of ShuffleNet ends."""

    def reorder(self, op: Patch, x: Value, old: Value, channels: Array, rest: Order) -> None:
        if len(rest) > 1 or x.shape != old.shape or not can_reshape_to(old.shape):
            return
        if _can_read(old, channels.size, _MAX_STEPS):
            _read(op, old, x, np.argsort(channels))


def _can_read(value: Value, count: int, steps: int) -> bool:
    if value.is_visible or not 0 < len(value.users) <= 2 or not steps or not has_plain_type(value):
        return False
    for node in value.users:
        others = [each for each in node.inputs if each is not value]
        if node.is_custom or len(others) + 1 != len(node.inputs):
            return False
        if node.inputs[data_position(node.op)] is not value:
            return False
        if _is_dense(node):
            fits = can_reorder(node.inputs[1], -1, count)
        elif node.op == "DEPTHWISE_CONV_2D":
            fits = all(can_reorder(each, -1, count) for each in others if each)
        else:
            channels = {data_position(node.op): (value.rank or 0) - 1}
            fits = len(node.outputs) == 1 and all(each.is_const for each in others if each)
            fits = fits and (indexing_map(node) or [])[-1:] == [channels] and is_axis_blind(node)
        if not fits or not (node.op in _DENSE or _can_read(node.output, count, steps - 1)):
            return False
    return True


def _read(op: Patch, old: Value, new: Value, places: Array) -> None:
    """Let the readers of `old` read `new`, which is `old[..., places]`."""
    for node in old.users:
        inputs = [new if each is old else each for each in node.inputs]
        weighted = 2 if node.op in _DENSE else 3 if node.op == "DEPTHWISE_CONV_2D" else 0
        inputs[1:weighted] = [v and reordered(op, v, places, -1) for v in inputs[1:weighted]]
        op.take_activation(node)
        result = op.clone(node, inputs, like=node.output)
        if node.op in _DENSE:
            op.replace(node.output, result)
        else:
            _read(op, node.output, result, places)


PASSES = [
    Pass(
        "fuse_channel_order",
        "Fold a channel shuffle or a pixel shuffle's channel order into weights.",
        *(IntoWriter, IntoReaders),
    )
]
