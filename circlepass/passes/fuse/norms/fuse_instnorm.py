"""Circle's INSTANCE_NORM: over height and width at rank 4, and over the last axis at rank 3."""

from collections.abc import Sequence

import numpy as np

from circlepass.analysis.axes import flat
from circlepass.analysis.moments import Parameter
from circlepass.analysis.norms import Norm
from circlepass.ir import DType, Node, Value
from circlepass.passes.common.norm_forms import Statistics, affine, kernel_epsilon, vectors
from circlepass.passes.common.norm_rule import Form, NormRule
from circlepass.rewrite import Pass, Patch, Rule
from circlepass.rewrite.patch import Context

_CHANNELS = {3: 1, 4: 3}
"""The dimension of the channels, by rank."""


def as_instance_norm(op: Patch, norm: Norm, _: Statistics) -> Value:
    gamma, beta, scale, bias = vectors(op, norm, norm.layout[_CHANNELS[len(norm.layout)]])
    epsilon = kernel_epsilon(norm.epsilon + (norm.moments.outer_epsilon or 0))
    result = op.INSTANCE_NORM(norm.x, gamma, beta, epsilon=epsilon)
    return affine(op, result, scale, bias)


def _has_channel_parameter(norm: Norm) -> bool:
    """At rank 3, only a scale or a shift with an entry for each channel tells it from a LayerNorm.

    The formula does not show a shift whose entries are all equal, or that has a single channel.
    """
    channels = norm.layout[1]
    varying = [each.layout for each in (norm.scale, norm.bias) if isinstance(each, Parameter)]
    if channels and any(channels in each for each in varying):
        return True
    last = norm.result.made_by("ADD")
    if last is None or isinstance(norm.scale, Parameter):
        return False
    sums = [last, *filter(None, (each.made_by("SUB") for each in last.inputs))]
    shifts = (value for node in sums for value in node.inputs if value.is_const)
    return any(each.rank == 3 and each.dims[1] == norm.x.dims[1] for each in shifts)


class InstanceNorm(NormRule):
    def accepts(self, norm: Norm) -> bool:
        layout, axes = norm.layout, norm.moments.axes
        if not norm.is_centred or bool(norm.moments.outer_epsilon) != bool(self.lossy):
            return False
        if len(layout) == 3:
            return axes == set(layout[2]) and _has_channel_parameter(norm)
        return len(layout) == 4 and axes == set(flat(layout[1:3]))

    def forms(self, context: Context) -> Sequence[Form]:
        return (as_instance_norm,)


class InstanceNormWithOuterEpsilon(InstanceNorm):
    lossy = "an epsilon that is added to the deviation moves under the square root"


class OnePlace(InstanceNorm):
    of_one_place = True


class OnePlaceWithOuterEpsilon(InstanceNormWithOuterEpsilon):
    of_one_place = True


class RepeatSingleParameters(Rule):
    """The kernel reads one gamma and one beta for each channel."""

    roots = ("INSTANCE_NORM",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        x, *parameters = node.inputs
        shape = x.dims
        channels = shape[_CHANNELS[len(shape)]] if len(shape) in _CHANNELS else 0
        single = [each for each in parameters if each.size == 1 and each.is_const]
        if channels < 2 or not single or x.dtype is not DType.FLOAT32:
            return None
        full = [np.full(channels, v.scalar, np.float32) if v in single else v for v in parameters]
        return op.clone(node, [x, *full], like=node.output)


PASSES = [
    Pass(
        "fuse_instnorm",
        "Turn each chain that normalises every channel of an image into one INSTANCE_NORM.",
        *(InstanceNorm, InstanceNormWithOuterEpsilon, OnePlace, OnePlaceWithOuterEpsilon),
        RepeatSingleParameters,
    )
]
