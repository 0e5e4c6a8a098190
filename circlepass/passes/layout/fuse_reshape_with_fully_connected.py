"""FULLY_CONNECTED takes any number of leading axes, and keeps them or flattens them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from circlepass.analysis.symbols import Symbols, plain_shape
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import Shape
from circlepass.ops import BINARY, UNARY, VIEWS
from circlepass.passes.layout.island import MANY_USERS
from circlepass.passes.layout.layouts import stored
from circlepass.passes.layout.rebuilding import keeps_numbers
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, ops
from circlepass.rewrite import Numbers, Pass, Rule, Stage

_RANKS = range(2, 5)
"""Delegates take these ranks."""
_LONGEST_CHAIN = 4


class ReshapeBefore(Pattern):
    stage = Stage.SIMPLIFY
    numbers = Numbers.QUANTIZED
    shares = True

    def pattern(self, x: Expr) -> Expr:
        rows = ops(*VIEWS)(x, ...).where(keeps_numbers)
        return ops.FULLY_CONNECTED(rows, ...).named("layer").where(rank=2)

    def replacement(self, op: Patch, x: Value, layer: Node) -> Value | None:
        # Dynamic-range kernels quantize along the last axis, so that has to be the depth.
        if x.rank not in _RANKS or x.dims[-1] != _depth(op, layer):
            return None
        return op.clone(layer, [x, *layer.inputs[1:]], like=layer.output, keep_num_dims=False)


class ReshapeAfter(Rule):
    """The layer takes over a RESHAPE of its result, also behind a bias and an activation."""

    roots = ("RESHAPE",)
    numbers = Numbers.QUANTIZED
    shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        chain = _chain_from_layer(node) if node.output.rank in _RANKS else None
        if chain is None or not keeps_numbers(node.output):
            return None
        layer, *steps = chain
        depth, units = _depth(op, layer), layer.output.dims[-1:]
        if depth is None or any(each.is_custom for each in steps):
            return None
        symbols = Symbols()
        symbols.shape(layer.inputs[0])
        sizes = symbols.shape(node.output) or ()
        if sizes[-1:] != units or any(each.output.dims[-1:] != units for each in steps):
            return None
        source = _source(op, layer.inputs[0], (*sizes[:-1], depth), symbols)
        if source is None:
            return None
        op.stop_at(*node.inputs[1:], *layer.inputs)
        op.take_activation(layer)
        old, inputs = layer.output, [source, *layer.inputs[1:]]
        new = op.clone(layer, inputs, keep_num_dims=len(sizes) > 2)
        for step in steps:
            op.take_activation(step)
            new = op.clone(step, [new if value is old else value for value in step.inputs])
            old = step.output
        if new.rank != node.output.rank:
            return None
        new.shape = node.output.shape
        return new


def _depth(op: Patch, layer: Node) -> int | None:
    weights = layer.inputs[1]
    is_plain = len(layer.outputs) == 1 and not (layer.option("weights_format") or weights.sparsity)
    shape = weights.static_shape
    return shape[1] if is_plain and shape and not op.context.target.unsupported(layer) else None


def _chain_from_layer(reshape: Node) -> list[Node] | None:
    """The FULLY_CONNECTED above, and the steps from it that treat all rows alike."""
    chain: list[Node] = []
    value = reshape.inputs[0]
    while len(chain) < _LONGEST_CHAIN and value.sole_user and (node := value.producer):
        chain.append(node)
        if node.op == "FULLY_CONNECTED":
            return chain[::-1]
        if node.op not in UNARY and node.op not in BINARY:
            break
        varying = [each for each in node.inputs if not _is_row(each)]
        if len(set(varying)) != 1:
            break
        value = varying[0]
    return None


def _is_row(value: Value) -> bool:
    return stored(value) is not None and math.prod(value.dims[:-1]) == 1


def _source(op: Patch, rows: Value, sizes: Shape, symbols: Symbols) -> Value | None:
    """The elements of `rows` in a shape from which the layer gives the leading axes of `sizes`."""
    for view in _other_views(rows, symbols):
        if symbols.shape(view) == sizes:
            return view
    if len(sizes) == 2 and rows.dims[-1:] == sizes[-1:]:
        return rows
    above = rows.made_by(*VIEWS)
    if above and rows.sole_user and keeps_numbers(rows) and can_reshape_to(plain_shape(sizes)):
        return op.RESHAPE(above.inputs[0], plain_shape(sizes))
    return None


def _other_views(value: Value, symbols: Symbols) -> Iterator[Value]:
    yield value
    view = value.made_by(*VIEWS)
    if view is not None and keeps_numbers(value):
        value = view.inputs[0]
        yield value
    for user in value.users if len(value.users) <= MANY_USERS else ():
        is_view = user.op in VIEWS and user.inputs[0] is value and keeps_numbers(user.output)
        # Any other computed shape might in turn depend on the layer's result.
        if is_view and (user.input(1).producer is None or symbols.has_met(user.output)):
            yield user.output


PASSES = [
    Pass(
        "fuse_reshape_with_fully_connected",
        "Remove the RESHAPEs around FULLY_CONNECTED that only flatten or restore leading axes.",
        ReshapeAfter,
        ReshapeBefore,
    )
]
