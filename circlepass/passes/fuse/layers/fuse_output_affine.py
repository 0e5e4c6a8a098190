"""A scale or a shift of each channel, after a linear layer, moves into its weights and bias."""

from collections.abc import Iterable

import numpy as np

from circlepass.analysis.affine import SCALES, SHIFTS, Affine, AffineStep, chain
from circlepass.analysis.downstream import is_recentred_later
from circlepass.analysis.layers import Layer, is_fixed
from circlepass.analysis.precision import MAX_LOSS
from circlepass.ir import DYNAMIC, Node, Value
from circlepass.passes.common.route import Route
from circlepass.passes.fuse.layers.integer_affine import FuseOnIntegers, Int16Shift
from circlepass.rewrite import MatchFailure, Pass, Patch, Rule, require
from circlepass.rewrite.guards.structure import require_plain, require_unshared
from circlepass.rewrite.patch import Context
from circlepass.rewrite.weights import rebuilt, scaled

_NEED_A_BIAS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_MAX_STEPS = 4
"""An unfolded batch norm has this many steps: (x - mean) / deviation * gamma + beta."""


def _path_to_layer(node: Node) -> tuple[list[AffineStep], Route | None]:
    steps = chain(node, _MAX_STEPS)
    if not steps:
        return steps, None
    first, route = steps[0], Route.of_moves(steps[0].source)
    # A scalar on a shared result starts many an activation function, and is no near miss.
    is_scalar = first.constant.size == 1 and not first.source.is_visible
    return steps, None if is_scalar and not all(each.sole_user for each in route.values) else route


class FuseAffine(Rule):
    """Takes the steps right after a layer, if they are all of `kinds` and each kind occurs."""

    def __init__(self, layer: str, *kinds: frozenset[str]) -> None:
        self.layer, self.kinds = layer, set(kinds)
        self.roots = frozenset().union(*kinds)

    def patches(self, context: Context, node: Node) -> Iterable[Patch | MatchFailure]:
        # Eleven of these rules look at each operator, so they share the walk to the layer.
        if FuseAffine not in context.scratch:
            context.scratch[FuseAffine] = _path_to_layer(node)
        steps, route = context.scratch[FuseAffine]
        is_near = route is not None and route.start.made_by(self.layer)
        if is_near and {SHIFTS if step.is_shift else SCALES for step in steps} == self.kinds:
            return super().patches(context, node)
        return ()

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        steps, route = op.context.scratch[FuseAffine]
        layer = Layer.of(route.start.producer, self.layer)
        if layer is None:
            is_product = not is_fixed(route.start.producer.inputs[1])
            require(is_product, "the layer's bias is computed, or its weights are shuffled")
            return None
        numbers = [step.along_channels(route.channel_axis, layer.channels) for step in steps]
        if any(each is None for each in numbers):
            return None
        shape = node.output.dims
        gains_rank = shape != steps[0].source.shape
        if gains_rank and (layer.is_transposed or shape.count(DYNAMIC) > 1):
            raise MatchFailure("the constant raises the rank of the layer's result")
        require_plain(layer.node)
        for value in route.values:
            require_unshared(value)
        affine = Affine.of(steps, numbers, layer.bias_numbers)
        # Kernels start their sums from the bias, so a large one rounds every term.
        is_large = SHIFTS in self.kinds and np.abs(affine.shift).max() > MAX_LOSS
        if is_large and is_recentred_later(node.output):
            raise MatchFailure("this large shift would round the layer's sums coarsely")
        weights = None
        if (affine.scale != 1).any():
            weights = scaled(op, layer.weights, affine.scale, layer.channel_axis)
        needs_bias = layer.bias or SHIFTS in self.kinds or self.layer in _NEED_A_BIAS
        bias = affine.shift if needs_bias else None
        activation = op.take_activation(node)
        if layer.is_transposed:  # Older kernels ignore its fused activation.
            plain = rebuilt(op, layer, None, weights, bias)
            return op.activated(route.followed(op, plain))
        fused = rebuilt(op, layer, None, weights, bias, fused_activation_function=activation)
        result: Value = route.followed(op, fused)
        return op.RESHAPE(result, shape, like=node.output) if gains_rank else result


def _rules(layer: str, *kinds: frozenset[str]) -> list[Rule]:
    return [FuseAffine(layer, *kinds), FuseOnIntegers([layer], *kinds)]


def _shift(name: str, layer: str, *more: Rule) -> Pass:
    summary = f"Fold an ADD or SUB of one constant per channel into the {layer} before it."
    return Pass(name, summary, *more, *_rules(layer, SHIFTS))


def _scale(name: str, layer: str) -> Pass:
    summary = f"Fold a MUL or DIV by one constant per channel into the {layer} before it."
    return Pass(name, summary, *_rules(layer, SCALES))


def _batchnorm(name: str, layer: str) -> Pass:
    summary = f"Fold a scale and a shift of each channel into the {layer} before them."
    return Pass(name, summary, *_rules(layer, SCALES, SHIFTS))


PASSES = [
    _shift("fuse_add_with_conv", "CONV_2D"),
    _shift("fuse_add_with_dwconv", "DEPTHWISE_CONV_2D"),
    _shift("fuse_add_with_tconv", "TRANSPOSE_CONV"),
    _shift(
        "fuse_add_with_fully_connected", "FULLY_CONNECTED", Int16Shift(["FULLY_CONNECTED"], SHIFTS)
    ),
    _scale("fuse_mul_with_conv", "CONV_2D"),
    _scale("fuse_mul_with_dwconv", "DEPTHWISE_CONV_2D"),
    _scale("fuse_mul_with_tconv", "TRANSPOSE_CONV"),
    _scale("fuse_mul_with_fullyconnected", "FULLY_CONNECTED"),
    _batchnorm("fuse_batchnorm_with_conv", "CONV_2D"),
    _batchnorm("fuse_batchnorm_with_dwconv", "DEPTHWISE_CONV_2D"),
    _batchnorm("fuse_batchnorm_with_tconv", "TRANSPOSE_CONV"),
]
