"""A fill of -10,000 sets the range of quantized scores, and leaves them hardly a step."""

from __future__ import annotations

import math

import numpy as np

from circlepass.analysis.attention import Kind, ScoreStep, read_softmax
from circlepass.analysis.fills import SMALLEST_FILL, filling_steps, holds_fill
from circlepass.passes.fuse.attention.masks import broadcasts_as_numpy
from circlepass.passes.fuse.attention.sharing import built_once
from circlepass.patterns import Node, Patch, Value, require
from circlepass.rewrite import Numbers, Rule, Stage

_HALF_STEP = 1 / 512
"""This is half a step of an 8-bit SOFTMAX. A row's masked places get less than that in all."""


class ShrinkFills(Rule):
    """Let a mask lower its scores by 12 or so, not by thousands, so that they quantize well."""

    name = "shrink_mask_fills"
    lossy = "a masked place keeps a small weight, which shows if its score is far above the others"
    roots = ("SOFTMAX",)
    stage = Stage.PREPARE  # Before a mask is rewritten with infinities.
    numbers = Numbers.EXACT  # The masks are float32, but their conditions and shapes are not.
    shares = True
    shallowest = 12

    def rewrite(self, op: Patch, node: Node) -> None:
        softmax = read_softmax(node)
        if softmax is None or not (found := filling_steps(softmax)):
            return
        step, gain = found[0]
        places = max((node.output.shape or (1,))[-1], 1)
        depth = max(self.shallowest, math.ceil(math.log(places / _HALF_STEP)))
        op.replace(step.node.output, _masked(op, step, SMALLEST_FILL / gain, depth / gain))


def _masked(op: Patch, step: ScoreStep, least: float, depth: float) -> Value:
    """A fill that stood in for the score is now added to it: scores have no fixed level."""
    scores, mask = step.source, step.operand
    if step.kind is Kind.FLOOR:
        op.stop_at(mask)
        return scores
    if step.kind is Kind.SHIFT:
        return op.ADD(scores, math.copysign(depth, step.number))
    if step.kind is Kind.BIAS:
        return op.call(step.node.op, scores, _shrunk(op, mask, least, depth))
    if step.kind is Kind.SELECT:
        require(broadcasts_as_numpy(step.node), "the condition selects whole rows", mask)
        numbers = (0.0, -depth) if step.node.inputs[1] is scores else (-depth, 0.0)
        return op.ADD(scores, built_once(op, "SELECT_V2", mask, *numbers))
    return op.ADD(scores, _shrunk(op, mask, least, depth, highest=0))


def _shrunk(
    op: Patch, mask: Value, least: float, depth: float, highest: float | None = None
) -> Value:
    """`mask` with `depth` for each fill, or with `highest` for the positive ones."""
    if not holds_fill(mask, least):
        return mask
    key = (__name__, mask, least, depth, highest)
    known: Value | None = op.context.memory.get(key)
    if known is not None and known.users:
        op.stop_at(mask)
        return known
    if mask.is_const or mask.producer is None:
        numbers = np.asarray(mask.const)
        clipped = np.clip(numbers, -depth, depth if highest is None else highest)
        known = op.constant(np.where(np.abs(numbers) >= least, clipped, numbers))
    else:
        operands = [_shrunk(op, each, least, depth, highest) for each in mask.producer.inputs]
        known = op.clone(mask.producer, operands, like=mask)
    op.context.memory[key] = known
    return known
