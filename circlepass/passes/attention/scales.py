"""Takes the scale off the scores: into the weights that make the queries, or onto the queries."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from circlepass.graph import DYNAMIC, Node, Value
from circlepass.graph.operators import VIEWS, data_position
from circlepass.passes.attention.recognise import PRODUCTS, Kind, Softmax, Step, read_step
from circlepass.passes.attention.sharing import Change
from circlepass.passes.attention.slices import Cut, read_cut
from circlepass.rewrite import Miss, Patch, require
from circlepass.rewrite.weights import scaled

_MOVES = VIEWS | {"BROADCAST_TO", "TILE", "TRANSPOSE"}
_LINEAR_IN_FIRST = _MOVES | {"NEG", "ROPE", "SLICE", "STRIDED_SLICE"}
_LINEAR_IN_ALL = ("ADD", "CONCATENATION", "SUB")
_MAX_NODES = 32
_MAX_COPIED_ELEMENTS = 4096


def scale_changes(softmax: Softmax) -> Iterator[Change]:
    """Ways to be rid of one scale, the best first."""
    product = softmax.scores.made_by(*PRODUCTS)
    if product is not None and not _multiplies_activations(product):
        product = None
    for step in filter(_is_plain_scale, softmax.unmasked_steps):
        for side in (0, 1) if product else (0,):
            yield partial(_fold, step=step, product=product, side=side)
        if product is not None and (product.inputs[0].size or math.inf) < (step.source.size or 0):
            yield partial(_fold, step=step, product=product, side=None)
    for side in (1, 0) if product else ():
        if product is not None and (own := _scale_on(product.inputs[side])):
            yield partial(_fold, step=own, product=None, side=0)
            yield partial(_hand_over, step=own, product=product, side=side)


def _multiplies_activations(product: Node) -> bool:
    return not product.input(2) and not any(v.is_const or v.buffer for v in product.inputs[:2])


def _is_plain_scale(step: Step) -> bool:
    return step.kind is Kind.SCALE and 2**-20 <= abs(step.number) <= 2**20


def _scale_on(value: Value) -> Step | None:
    for _ in range(_MAX_NODES):
        if not (move := value.made_by(*_MOVES)):
            break
        value = move.inputs[0]
    step = read_step(value)
    return step if step and _is_plain_scale(step) else None


def _fold(op: Patch, step: Step, product: Node | None, side: int | None) -> None:
    if step.source.shape == step.node.output.shape:
        rebuild = _Rebuild(op, step.number, product, side)
        rebuild.finish(step.node, lambda: rebuild.scaled(step.source))


def _hand_over(op: Patch, step: Step, product: Node, side: int) -> None:
    """The scale of one operand goes to the other, which may have weights to take it."""
    rebuild = _Rebuild(op, step.number, None, 0)

    def build() -> Value:
        operands = list(product.inputs)
        operands[1 - side] = rebuild.scaled(operands[1 - side])
        operands[side] = rebuild.without(operands[side], step)
        return op.clone(product, operands, like=product.output)

    rebuild.finish(product, build)


class _Rebuild:
    """Builds a linear region anew, with a factor in the constants where it begins."""

    def __init__(self, op: Patch, factor: float, product: Node | None, side: int | None) -> None:
        """The factor enters `product` by operand `side`, or by a new MUL if that is None."""
        self._op, self._factor, self._product, self._side = op, factor, product, side
        self._twins: dict[Value, Value] = {}
        self._visited: set[Node] = set()

    def finish(self, last: Node, build: Callable[[], Value]) -> None:
        """Replace the result of `last`, unless something else needs the unscaled values."""
        op = self._op
        try:
            op.replace(last.output, build())
            read = {value for node in op.nodes for value in node.inputs}
            for old, new in self._twins.items():
                require(not old.is_visible and old not in read, "needed as it is", old)
                for user in old.users:
                    if user is not last and user not in self._visited:
                        require(user.op == "SHAPE", "used elsewhere", old)
                        op.replace(user.output, op.clone(user, [new], like=user.output))
        except Miss:
            # No near miss: a scale that stays is ordinary, and costs little.
            op.replacements.clear()

    def scaled(self, value: Value) -> Value:
        if value.is_const:
            return self._constant(value, self._factor)
        if value not in self._twins:
            self._twins[value] = self._scaled(self._visit(value), value)
        return self._twins[value]

    def without(self, value: Value, step: Step) -> Value:
        node = self._visit(value)
        if node is step.node:
            require(step.source.shape == value.shape, "the scale broadcasts")
            self._twins[value] = step.source
            return step.source
        return self._clone(node, 0, self.without(node.inputs[0], step))

    def _visit(self, value: Value) -> Node:
        node = require(value.producer, "no layer computes it")
        require(not node.activation and len(self._visited) < _MAX_NODES, "not linear")
        self._visited.add(node)
        return node

    def _clone(self, node: Node, position: int, operand: Value) -> Value:
        inputs = [self._op.replacements.get(each, each) for each in node.inputs]
        inputs[position] = operand
        self._twins[node.output] = self._op.clone(node, inputs, like=node.output)
        return self._twins[node.output]

    def _scaled(self, node: Node, value: Value) -> Value:
        if node is self._product:
            if self._side is None:
                return self._clone(node, 0, self._op.MUL(node.inputs[0], self._factor))
            return self._clone(node, self._side, self.scaled(node.inputs[self._side]))
        if node.op == "FULLY_CONNECTED":
            return self._layer(node, self._factor)
        if (cut := read_cut(value)) and _is_of_projection(cut):
            return self._columns(cut, value)
        if node.op in _LINEAR_IN_FIRST:
            return self._clone(node, 0, self.scaled(node.inputs[0]))
        if node.op in _LINEAR_IN_ALL:
            return self._op.clone(node, [self.scaled(each) for each in node.inputs], like=value)
        step = require(read_step(value), "not linear")
        require(step.kind in (Kind.SCALE, Kind.GATE), "not linear")
        position = node.inputs.index(step.source)
        if step.kind is Kind.SCALE and step.number != -1 and step.source.shape == value.shape:
            return self._op.MUL(step.source, step.number * self._factor)
        if step.operand.is_const and step.operand.size == (value.shape or (0,))[-1]:
            # The gain of a norm on the queries. A larger constant is a rotary table, and shared.
            return self._clone(node, 1 - position, self.scaled(step.operand))
        return self._clone(node, position, self.scaled(step.source))

    def _constant(self, value: Value, factor: ArrayLike) -> Value:
        if not value:
            return value
        is_small = (value.size or 0) <= _MAX_COPIED_ELEMENTS
        require(is_small or (value.sole_user and (value.storage or value).sole_user), "shared")
        twin = scaled(self._op, value, factor, axis=0 if value.rank == 2 else -1)
        require(value.producer is None or twin.producer or value.rank != 2, "float16 would go")
        return twin

    def _layer(self, node: Node, factor: ArrayLike) -> Value:
        constants = [self._constant(each, factor) for each in node.inputs[1:]]
        self._twins[node.output] = self._op.clone(node, [node.inputs[0], *constants], node.output)
        return self._twins[node.output]

    def _columns(self, cut: Cut, value: Value) -> Value:
        """Where one layer makes queries, keys and values, only some of its rows are scaled."""
        require(cut.source not in self._twins, "the queries are in several pieces")
        factors = np.ones(cut.length, np.float32)
        factors[cut.start : cut.stop] = self._factor
        whole, result = self._projection(cut.source, factors), value
        for user in cut.source.users:
            if user.op != "SHAPE":
                self._visited.add(user)
                inputs = list(user.inputs)
                inputs[data_position(user.op)] = whole
                twin = self._op.node(user.op, inputs, user.options, user.outputs)
                for old, new in zip(user.outputs, twin.outputs, strict=True):
                    other = require(read_cut(old), "the queries are used elsewhere")
                    if old is value:
                        result = new
                    else:
                        require(other.avoids(cut), "the queries are used elsewhere")
                        self._op.replace(old, new)
        return result

    def _projection(self, value: Value, factors: ArrayLike) -> Value:
        node = self._visit(value)
        if node.op == "FULLY_CONNECTED":
            return self._layer(node, factors)
        return self._clone(node, 0, self._projection(node.inputs[0], factors))


def _is_of_projection(cut: Cut) -> bool:
    """Whether it takes some of the output channels of a FULLY_CONNECTED."""
    view = cut.source.made_by(*VIEWS)
    result = view.inputs[0] if view else cut.source
    is_last = cut.axis + 1 == cut.source.rank and cut.length != DYNAMIC
    channels = (result.shape or (0,))[-1]
    return is_last and channels == cut.length and result.made_by("FULLY_CONNECTED") is not None
