"""max(x, 0) + alpha * min(x, 0), in the spellings that exporters give the two parts."""

import numpy as np

from circlepass.graph import DYNAMIC, Activation, Array, DType, Node, Value
from circlepass.graph.operators import CLAMPS
from circlepass.match import anything, fill
from circlepass.passes.arithmetic.affine import SHIFTS, Affine, Step, activated, chain
from circlepass.rewrite import Pass, Patch, Rule, Stage, require
from circlepass.rewrite.weights import stored_like

_MAX_RANK = 4
"""Of the kernel's broadcast."""


def _limited(value: Value, extremum: str) -> Value | None:
    """x, if `value` is `extremum`(x, 0)."""
    node = value.made_by(extremum)
    for x, _ in fill(anything, 0).with_commutative_args_of(node) if node else ():
        return x
    return None


def _rectified(value: Value) -> Value | None:
    relu = value.made_by("RELU")
    return relu.inputs[0] if relu else _limited(value, "MAXIMUM")


def _negative_part(op: Patch, value: Value, x: Value) -> float | None:
    """k, if `value` is k * min(x, 0)."""
    node = value.producer
    if node is None:
        return None
    if _limited(value, "MINIMUM") is x:
        return 1
    if node.op == "SUB" and (absolute := node.inputs[1].made_by("ABS")):
        return 2 if node.inputs[0] is x is absolute.inputs[0] else None
    is_fused = node.activation == Activation.RELU  # As in one MUL by -1 with a fused RELU.
    negated = value if is_fused else _rectified(value)
    negation = negated.producer if negated else None
    if negation is None or (negation.activation and not is_fused):
        return None
    if negation.op == "NEG":
        return -1 if negation.inputs[0] is x else None
    step = Step.of(negation)
    if step is None or step.source is not x or step.is_shift != step.negates:
        return None
    if step.constant.scalar != (0 if step.negates else -1):
        return None
    op.take_activation(negation)
    return -1


class Prelu(Rule):
    roots = SHIFTS
    stage = Stage.RECOGNISE

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        for positive, other in (node.inputs, node.inputs[::-1])[: 2 if node.op == "ADD" else 1]:
            x = _rectified(positive)
            if x is None or other.producer is None or x.dtype is not DType.FLOAT32:
                continue
            steps = chain(other.producer, 3)
            while steps and not (factor := _negative_part(op, steps[0].source, x)):
                del steps[0]
            if steps and factor and not any(step.is_shift for step in steps):
                return self._fused(op, x, steps, factor if node.op == "ADD" else -factor)
        return None

    def _fused(self, op: Patch, x: Value, steps: list[Step], factor: float) -> Value | None:
        shape, result = x.shape, op.root.output
        require(shape == result.shape, "a constant broadcasts the result to a larger shape", result)
        require(shape and len(shape) <= _MAX_RANK, "PRELU takes ranks from 1 to 4", x)
        slope = require(Affine.of(steps), "the slope is zero or extreme", result).scale * factor
        largest = max((step.constant for step in steps), key=lambda each: each.size or 0)
        fused = self.operator(op, x, np.atleast_1d(slope), largest)
        if fused and op.root.activation in CLAMPS:
            return activated(op, fused, op.take_activation(op.root))
        return fused

    def operator(self, op: Patch, x: Value, slope: Array, original: Value) -> Value | None:
        channels = (x.shape or ())[-1]
        if slope.size == 1 and channels != DYNAMIC and op.scene.model.format != "circle":
            slope = np.full(channels, slope.item())
        return op.PRELU(x, stored_like(op, slope, original))


class LeakyRelu(Prelu):
    """A Circle file gets PRELU even for one slope, as it does from luci."""

    def operator(self, op: Patch, x: Value, slope: Array, original: Value) -> Value | None:
        if slope.size > 1 or op.scene.model.format == "circle":
            return None
        return op.LEAKY_RELU(x, alpha=float(np.float32(slope.item())))


PASSES = [
    Pass(
        "fuse_prelu",
        "Turn max(x, 0) + alpha * min(x, 0), in its usual spellings, into PRELU or LEAKY_RELU.",
        LeakyRelu,
        Prelu,
    )
]
