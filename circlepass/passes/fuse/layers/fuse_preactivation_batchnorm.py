"""RELU(x * gamma + beta) is RELU(x + beta / gamma) * gamma, where gamma is positive.

The shift can then move up into the bias of a convolution, and the scale down into the filters of
those that follow.
"""

import numpy as np

from circlepass.analysis.affine import IMMODERATE, MAX_SHIFT, AffineStep, chain
from circlepass.analysis.layers import Layer
from circlepass.analysis.precision import MAX_LOSS, loss, require_precision
from circlepass.ir import Activation, Array, Node, Value
from circlepass.ops import CONVOLUTIONS, passed_axes
from circlepass.passes.common.route import Route
from circlepass.passes.fuse.layers.fuse_input_affine import MAX_READERS, reader
from circlepass.rewrite import MatchFailure, Pass, Patch, Rule, require
from circlepass.rewrite.weights import rebuilt, scaled, stored_like

_MAX_VISITS = 8
_ALMOST_ZERO = 1e-10
_NEGLIGIBLE = 2.0**-64
"""Stands in for a gamma of 0: the channel is then RELU(beta), to within rounding."""


def _pair(node: Node) -> tuple[AffineStep, AffineStep, Array, Array] | None:
    """The MUL, the ADD, gamma and beta of a batch norm that ends in `node` and a RELU."""
    steps = chain(node, 2) if node.activation == Activation.RELU else []
    if len(steps) < 2 or steps[0].node.op != "MUL":
        return None
    shape = node.output.shape
    if not shape or shape[-1] < 1 or steps[0].source.shape != shape:
        return None
    gamma, beta = (step.by_channel(-1, shape[-1]) for step in steps)
    return None if gamma is None or beta is None else (steps[0], steps[1], gamma, beta)


def _bias_above(end: Value, channels: int) -> tuple[Layer, Route] | None:
    """A convolution whose bias shifts `end`, and nothing before it that is used elsewhere."""
    routes: list[tuple[Value, ...]] = [(end,)]
    for visit, values in enumerate(routes):
        node = values[0].producer
        if node is None or node.activation or visit > _MAX_VISITS:
            continue
        if (layer := Layer.of(node, *CONVOLUTIONS)) and layer.channels == channels:
            return layer, Route(values)
        if node.op in ("ADD", "MAX_POOL_2D") and node.inputs.count(node.inputs[0]) == 1:
            routes += [(each, *values) for each in node.inputs if each.sole_user]
    return None


def _shifted(op: Patch, above: tuple[Layer, Route], shift: Array) -> Value:
    layer, route = above
    return route.followed(op, rebuilt(op, layer, bias=layer.bias_numbers + shift))


def _residual(value: Value, user: Node) -> tuple[Route, Node, tuple[Layer, Route]] | None:
    """Find the path through pools to an ADD whose other operand can take a shift of `value`."""
    values, node = [value], user
    while node.op == "MAX_POOL_2D" and not node.activation and len(values) < _MAX_VISITS:
        if (following := node.output.sole_user) is None:
            return None
        values, node = [*values, node.output], following
    others = [each for each in node.inputs if each is not values[-1] and each.sole_user]
    if node.op != "ADD" or not others or not value.shape:
        return None
    above = _bias_above(others[0], value.shape[-1])
    return above and (Route(tuple(values)), node, above)


def _readers(result: Value) -> list[tuple[Layer, Route]] | None:
    """The layers that read `result`, directly or through MEANs, if nothing else does."""
    if result.is_visible or not 0 < len(result.users) <= MAX_READERS:
        return None
    found = []
    for user in result.users:
        values = [result]
        while user.op == "MEAN" and (following := user.output.sole_user):
            if passed_axes(user).get(-1) != -1:
                return None
            values, user = [*values, user.output], following
        layer = reader(user, values[-1], "CONV_2D", "FULLY_CONNECTED")
        if layer is None or not layer.weights.is_const:
            return None
        found.append((layer, Route(tuple(values))))
    return found


class SplitBatchNorm(Rule):
    roots = ("ADD",)

    def __init__(self, only_on_request: bool = False) -> None:
        """On request it takes a gamma near 0 too. The huge shift would overflow in float16."""
        self.only_on_request = only_on_request

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if (pair := _pair(node)) is None:
            return None
        scaling, shifting, gamma, beta = pair
        x, lowest, gamma = scaling.source, gamma.min(), np.maximum(gamma, _NEGLIGIBLE)
        require(lowest >= 0, "a negative gamma cannot pass the RELU", scaling.constant)
        shift = beta if self.only_on_request else beta / gamma
        require(np.abs(shift).max() <= MAX_SHIFT, IMMODERATE)
        require_precision(beta, node.output)
        shifted, readers = _shift_upwards(op, x, gamma, beta), _scale_downwards(op, node, gamma)
        relu = {"fused_activation_function": op.take_activation(node)}
        if not readers:
            shifted = require(shifted, "no layer before or after the batch norm can take it")
            return op.MUL(shifted, gamma, **relu)
        if shifted:
            result = op.RELU(shifted)
        else:
            result = op.ADD(x, stored_like(op, beta / gamma, shifting.constant), **relu)
        for layer, route, weights in readers:
            op.replace(layer.node.output, rebuilt(op, layer, route.followed(op, result), weights))
        return None


def _shift_upwards(op: Patch, x: Value, gamma: Array, beta: Array) -> Value | None:
    """x + beta / gamma from a convolution's bias. A residual user of x gets it subtracted again."""
    above = None if x.is_visible or len(x.users) > 2 else _bias_above(x, len(gamma))
    if above is None or loss(above[0].bias_numbers, x) > MAX_LOSS:
        return None
    shift = beta / gamma
    if not x.sole_user and not any(_is_absorbed(x, user, shift) for user in x.users):
        return None
    shifted = _shifted(op, above, shift)
    if not x.sole_user:
        op.replace(x, op.SUB(shifted, shift))
    return shifted


def _scale_downwards(op: Patch, node: Node, gamma: Array) -> list[tuple[Layer, Route, Value]]:
    """Return all the layers that read the norm, each with its new weights, or else none."""
    try:
        found = _readers(node.output) or ()
        return [(layer, route, scaled(op, layer.weights, gamma, -1)) for layer, route in found]
    except MatchFailure:
        return []


def _is_absorbed(x: Value, user: Node, shift: Array) -> bool:
    """Whether ShiftIntoResidual will remove a SUB of `shift` between `x` and `user`."""
    if (found := _residual(x, user)) is None:
        return False
    _, total, (layer, _) = found
    return loss(np.abs(shift) + np.abs(layer.bias_numbers), total.output) <= MAX_LOSS


class ShiftIntoResidual(Rule):
    """(x - shift) + convolution: the convolution's bias takes the shift."""

    roots = ("SUB",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        step, user, shape = AffineStep.of(node), node.output.sole_user, node.output.shape
        if step is None or user is None or step.negates or node.activation:
            return None
        found = _residual(node.output, user) if step.source.shape == shape else None
        shift = step.by_channel(-1, shape[-1]) if found and shape else None
        if found is None or shift is None or not _is_absorbed(node.output, user, -shift):
            return None
        route, total, above = found
        operands = [route.followed(op, step.source), _shifted(op, above, shift)]
        op.take_activation(total)
        op.replace(total.output, op.clone(total, operands, like=total.output))
        return None


class PositiveGamma(Rule):
    roots = ("ADD",)
    lossy = "each channel whose gamma is negative becomes almost constant"

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        pair = _pair(node)
        if pair is None or not (pair[2] < 0).any():
            return None
        scaling, shifting = pair[:2]
        gamma = np.where(scaling.numbers < 0, _ALMOST_ZERO, scaling.numbers)
        return op.clone(node, [op.MUL(scaling.source, gamma), shifting.constant])


PASSES = [
    Pass(
        "fuse_preactivation_batchnorm",
        "Move the shift of a batch norm before a RELU into the convolution above, its scale below.",
        SplitBatchNorm(only_on_request=True),
        SplitBatchNorm(),
        ShiftIntoResidual,
    ),
    Pass(
        "make_batchnorm_gamma_positive",
        "Set each negative gamma of a batch norm before a RELU to 1e-10.",
        PositiveGamma,
    ),
]
