"""Takes the scale off the scores: into the weights that make the queries, or onto the queries."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from circlepass.analysis.attention import Kind, ScoreStep, Softmax, read_step
from circlepass.analysis.precision import require_precision
from circlepass.analysis.slices import Cut, read_cut
from circlepass.ir import Node, Value
from circlepass.ops import PRODUCTS, VIEWS
from circlepass.passes.fuse.attention.sharing import Change
from circlepass.rewrite import MatchFailure, Patch, require
from circlepass.rewrite.weights import scaled

_MOVES = VIEWS | {"BROADCAST_TO", "TILE", "TRANSPOSE"}
_LINEAR_IN_FIRST = _MOVES | {"NEG", "ROPE", "SLICE", "STRIDED_SLICE"}
_LINEAR_IN_ALL = ("ADD", "CONCATENATION", "SUB")
_MAX_NODES = 32
_MAX_COPIED_ELEMENTS = 4096


def scale_changes(softmax: Softmax) -> Iterator[Change]:
    """Yield the changes that remove one scale, the best first."""
    product = softmax.scores.made_by(*PRODUCTS)
    if product and (product.input(2) or any(v.is_const or v.buffer for v in product.inputs[:2])):
        product = None  # It is a layer.
    for step in filter(_is_plain_scale, softmax.unmasked_steps):
        for side in (0, 1) if product else (0,):
            yield partial(_move, step, product, side)
        if product and (product.inputs[0].size or math.inf) < (step.source.size or 0):
            yield partial(_move, step, product, None)
    for side in (1, 0):
        if product and (own := _scale_on(product.inputs[side])):
            yield partial(_move, own, None, 0)
            yield partial(_move, own, product, 1 - side, is_on_operand=True)


def _is_plain_scale(step: ScoreStep) -> bool:
    keeps_shape = step.source.shape == step.node.output.shape
    return step.kind is Kind.SCALE and keeps_shape and 2**-20 <= abs(step.number) <= 2**20


def _scale_on(value: Value) -> ScoreStep | None:
    while move := value.made_by(*_MOVES):
        value = move.inputs[0]
    step = read_step(value)
    return step if step and _is_plain_scale(step) else None


def _move(
    step: ScoreStep, product: Node | None, side: int | None, op: Patch, is_on_operand: bool = False
) -> None:
    """The scale enters `product` by operand `side`, or by a new MUL if that is None.

    Weights are read only once a rehearsal has gone through.
    """
    try:
        for patch in (Patch(op.context, op.root), op):
            rebuild = _Rebuild(patch, step, product, side, is_rehearsal=patch is not op)
            if product and side is not None and is_on_operand:
                rebuild.hand_over(product, side)
            else:
                rebuild.finish(step.node, rebuild.scaled(step.source))
    except MatchFailure:
        op.replacements.clear()  # No near miss: a scale that stays is ordinary, and costs little.


class _Rebuild:
    """Builds a linear region anew, with the factor of `step` in the constants where it begins."""

    def __init__(
        self, op: Patch, step: ScoreStep, product: Node | None, side: int | None, is_rehearsal: bool
    ) -> None:
        self._op, self._step, self._factor = op, step, step.number
        self._product, self._side, self._is_rehearsal = product, side, is_rehearsal
        self._clones: dict[Value, Value] = {}
        self._visited: set[Node] = set()

    def hand_over(self, product: Node, side: int) -> None:
        """The scale of one operand goes to the other, which may have weights to take it."""
        operands = list(product.inputs)
        operands[side] = self.scaled(operands[side])
        operands[1 - side] = self._unscaled(operands[1 - side])
        self.finish(product, self._op.clone(product, operands, like=product.output))

    def finish(self, last: Node, result: Value) -> None:
        """Nothing but SHAPE may still need the unscaled values."""
        op = self._op
        op.replace(last.output, result)
        read = {value for node in op.nodes for value in node.inputs}
        for old, new in self._clones.items():
            require(not old.is_visible and old not in read, "needed as it is", old)
            for user in old.users:
                if user is not last and user not in self._visited:
                    require(user.op == "SHAPE", "used elsewhere", old)
                    op.replace(user.output, op.clone(user, [new], like=user.output))

    def scaled(self, value: Value) -> Value:
        if value.is_const:
            return self._constant(value, self._factor)
        if value not in self._clones:
            self._clones[value] = self._scaled(self._visit(value), value)
        return self._clones[value]

    def _unscaled(self, value: Value) -> Value:
        node = self._visit(value)
        if node is self._step.node:
            self._clones[value] = self._step.source
            return self._step.source
        return self._clone(node, 0, self._unscaled(node.inputs[0]))

    def _visit(self, value: Value) -> Node:
        node = require(value.producer, "no layer computes it")
        require(not node.activation and len(self._visited) < _MAX_NODES, "not linear")
        self._visited.add(node)
        return node

    def _clone(self, node: Node, position: int, operand: Value) -> Value:
        inputs = [self._op.replacements.get(each, each) for each in node.inputs]
        inputs[position] = operand
        self._clones[node.output] = self._op.clone(node, inputs, like=node.output)
        return self._clones[node.output]

    def _scaled(self, node: Node, value: Value) -> Value:
        if node is self._product:
            if (side := self._side) is None:
                return self._clone(node, 0, self._op.MUL(node.inputs[0], self._factor))
            return self._clone(node, side, self.scaled(node.inputs[side]))
        if node.op == "FULLY_CONNECTED":
            return self._layer(node, self._factor)
        if (cut := read_cut(value)) and _is_of_projection(cut):
            return self._columns(cut, value)
        if node.op in _LINEAR_IN_FIRST:
            return self._clone(node, 0, self.scaled(node.inputs[0]))
        if node.op in _LINEAR_IN_ALL:
            self._require_precision(node.inputs, value)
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
        if value.producer is not None and value.rank == 2:
            is_power_of_two = abs(math.frexp(self._factor)[0]) == 0.5
            require(is_power_of_two, "float16 weights would be rounded again, or widened")
        if self._is_rehearsal:
            return value
        return scaled(self._op, value, factor, axis=0 if value.rank == 2 else -1)

    def _require_precision(self, addends: list[Value], result: Value) -> None:
        for numbers in (np.asarray(each.const) for each in addends if each.is_const):
            require_precision(numbers * self._factor, result, numbers)

    def _layer(self, node: Node, factor: ArrayLike) -> Value:
        self._require_precision(node.inputs[2:], node.output)
        constants = [self._constant(each, factor) for each in node.inputs[1:]]
        self._clones[node.output] = self._op.clone(node, [node.inputs[0], *constants], node.output)
        return self._clones[node.output]

    def _columns(self, cut: Cut, value: Value) -> Value:
        """Where one layer makes queries, keys and values, only some of its rows are scaled."""
        require(cut.source not in self._clones, "the queries are in several pieces")
        factors = np.ones(cut.length, np.float32)
        factors[cut.start : cut.stop] = self._factor
        whole, result = self._projection(cut.source, factors), value
        for user in cut.source.users:
            if user.op != "SHAPE":
                self._visited.add(user)
                inputs = [whole if each is cut.source else each for each in user.inputs]
                clone = self._op.node(user.op, inputs, user.options, user.outputs)
                for old, new in zip(user.outputs, clone.outputs, strict=True):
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
    is_last = cut.axis + 1 == cut.source.rank
    channels = (result.shape or (0,))[-1]
    return is_last and channels == cut.length and result.made_by("FULLY_CONNECTED") is not None
