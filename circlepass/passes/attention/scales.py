"""Takes the scale off the scores: into the weights that make the queries, or onto the queries."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from circlepass.analysis.attention import PRODUCTS, Kind, Softmax, Step, read_step
from circlepass.ir import Node, Value
from circlepass.passes.attention.linear import MAX_NODES, MOVES, Rebuild, Route, attempt
from circlepass.passes.attention.sharing import Change
from circlepass.rewrite import Patch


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
    for _ in range(MAX_NODES):
        if not (move := value.made_by(*MOVES)):
            break
        value = move.inputs[0]
    step = read_step(value)
    return step if step and _is_plain_scale(step) else None


def _fold(op: Patch, step: Step, product: Node | None, side: int | None) -> None:
    if step.source.shape == step.node.output.shape:
        attempt(op, step.node, Route(step.number, product, side), lambda r: r.scaled(step.source))


def _hand_over(op: Patch, step: Step, product: Node, side: int) -> None:
    """The scale of one operand goes to the other, which may have weights to take it."""

    def build(rebuild: Rebuild) -> Value:
        operands = list(product.inputs)
        operands[1 - side] = rebuild.scaled(operands[1 - side])
        operands[side] = rebuild.without(operands[side], step)
        return rebuild.op.clone(product, operands, like=product.output)

    attempt(op, product, Route(step.number), build)
