"""Two layers on one input, whose results are added, are one layer."""

import numpy as np

from circlepass.analysis.affine import SHIFTS
from circlepass.analysis.layers import Layer
from circlepass.analysis.precision import require_precision
from circlepass.ir import Node, Value
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.rewrite import Pass, Patch, Rule, require
from circlepass.rewrite.weights import rebuilt, stored_like


def _operand(value: Value) -> Layer | None:
    layer = Layer.of(value.producer, "FULLY_CONNECTED") if value.sole_user else None
    return layer if layer and layer.weights.is_const and not layer.node.activation else None


class SumOfLayers(Rule):
    roots = SHIFTS

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        left, right = node.inputs
        first = _operand(left)
        second = first and _operand(right)
        if first is None or second is None or first.source is not second.source:
            return None
        if first.weights.shape != second.weights.shape or left.shape != right.shape:
            return None
        size = first.weights.size or 0
        require(4 * size <= MAX_FOLDED_BYTES, "the weights are too large", first.weights)
        sign = 1 if node.op == "ADD" else -1
        biases = first.bias_numbers, sign * second.bias_numbers
        require_precision(np.abs(biases).max(0), node.output, biases[0] + biases[1])
        parts = np.asarray(first.weights.const), np.asarray(second.weights.const)
        with np.errstate(all="ignore"):
            weights = parts[0] + sign * parts[1]
        require_precision(np.abs(parts[0]).max(1), node.output, np.abs(weights).max(1))
        return rebuilt(
            op,
            first,
            weights=stored_like(op, weights, first.weights),
            bias=biases[0] + biases[1] if first.bias or second.bias else None,
            fused_activation_function=op.take_activation(node),
        )


PASSES = [
    Pass(
        "fuse_horizontal_fc_layers",
        "Turn the sum or difference of two FULLY_CONNECTED on one input into one.",
        SumOfLayers,
    )
]
