"""Two layers on one input, whose results are added, are one layer."""

import numpy as np

from circlepass.analysis.affine import SHIFTS
from circlepass.analysis.layers import Layer
from circlepass.analysis.precision import require_precision
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, ops, require
from circlepass.rewrite import MatchFailure, Stage
from circlepass.rewrite.guards.structure import require_plain, require_unshared
from circlepass.rewrite.weights import rebuilt, stored_like


def _layer(node: Node) -> Layer:
    """Sharing and activations are refused here, before the weights are read."""
    require_plain(node)
    require_unshared(node.output)
    layer = Layer.of(node, "FULLY_CONNECTED")
    if layer is None or not layer.weights.is_const:
        raise MatchFailure("the weights and the bias are not plain float constants", node.output)
    return layer


class SumOfLayers(Pattern):
    """Turn the sum or difference of two FULLY_CONNECTED on one input into one."""

    name = "fuse_horizontal_fc_layers"
    stage = Stage.SIMPLIFY

    def pattern(self, x: Expr) -> Expr:
        layer = ops.FULLY_CONNECTED(x, ...)
        return ops(*SHIFTS)(layer.named("left"), layer.named("right"))

    def replacement(self, op: Patch, left: Node, right: Node) -> Value:
        node, first, second = op.root, _layer(left), _layer(right)
        shapes = {(each.weights.shape, each.node.output.shape) for each in (first, second)}
        require(len(shapes) == 1, "the two layers differ in shape")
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
