"""LayerNorm and RMSNorm, in the fastest form that the target has."""

from collections.abc import Sequence

import numpy as np

from circlepass.analysis.moments import Parameter
from circlepass.analysis.norms import Norm, is_centred
from circlepass.ir import DYNAMIC, DType
from circlepass.passes.common.norm_forms import (
    Statistics,
    affine,
    as_rows,
    has_kernel,
    kernel_epsilon,
    placed,
    vector,
)
from circlepass.passes.common.norm_rule import Form, NormRule
from circlepass.passes.common.views import reshaped
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, constant, ops, require
from circlepass.rewrite import Pass, Rule, Stage
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region
from circlepass.rewrite.weights import stored_like


def as_chain(op: Patch, norm: Norm, statistics: Statistics) -> Value:
    return statistics.normalised(op, placed(op, norm, norm.scale), placed(op, norm, norm.bias))


def as_rms_norm(op: Patch, norm: Norm, statistics: Statistics) -> Value:
    """The kernel takes rank 3 or 4, the last dimension, and a gamma of rank 1."""
    require(has_kernel(op, "RMS_NORM", norm.x), "the target has no RMS_NORM for this shape")
    rows, axes = as_rows(op, norm, statistics.centred, (3, 4))
    scale = norm.scale
    gamma = vector(op, norm, scale, axes if isinstance(scale, Parameter) else ())
    if gamma is None:
        gamma = op.constant([1.0])
    else:
        scale = 1.0
    result = op.RMS_NORM(rows, gamma, epsilon=kernel_epsilon(norm.epsilon))
    result = reshaped(op, result, norm.x.shape)
    return affine(op, result, placed(op, norm, scale), placed(op, norm, norm.bias))


class Normalisation(NormRule):
    counts_sites = True

    def __init__(self, centred: bool) -> None:
        self.centred = centred

    def accepts(self, norm: Norm) -> bool:
        return norm.is_centred == self.centred and not norm.moments.outer_epsilon

    def forms(self, context: Context) -> Sequence[Form]:
        return (as_rms_norm, as_chain) if context.has("RMS_NORM") else (as_chain,)

    def is_gain(self, region: Region, norm: Norm) -> bool:
        # RMS_NORM keeps its statistics to itself: whoever else reads them would compute them again.
        remaining = {node.op for node in (*region.new_nodes, *region.surviving)}
        return not {"RMS_NORM", "SQUARE"} <= remaining and super().is_gain(region, norm)


class ExistingRmsNorm(Rule):
    """Counts an RMS_NORM for the report, and changes nothing."""

    roots = ("RMS_NORM",)
    stage = Stage.RECOGNISE

    def __init__(self, centred: bool) -> None:
        self.centred = centred

    def rewrite(self, op: Patch, node: Node) -> None:
        if node.output.dtype is DType.FLOAT32 and is_centred(node.inputs[0]) == self.centred:
            op.found("layernorm" if self.centred else "rmsnorm")


class ScaleIntoRmsNorm(Pattern):
    stage = Stage.SIMPLIFY

    def pattern(self, x: Expr, gamma: Expr, scale: Expr) -> Expr:
        return ops.MUL(ops.RMS_NORM(x, constant(gamma)).named("norm"), constant(scale))

    def replacement(self, op: Patch, norm: Node, x: Value, gamma: Value, scale: Value) -> Value:
        require(x.shape and x.shape[-1] != DYNAMIC, "the number of channels is not fixed", x)
        for each in (scale, gamma):
            require(each.size == (each.shape or (1,))[-1], "it varies along another axis", each)
        product = np.asarray(gamma.const).reshape(-1) * np.asarray(scale.const).reshape(-1)
        return op.activated(op.clone(norm, [x, stored_like(op, product, scale)], like=norm.output))


PASSES = [
    Pass(
        "fuse_layernorm",
        "Give each LayerNorm its shortest two-pass form, or RMS_NORM on the centred input.",
        *(Normalisation(centred=True), ExistingRmsNorm(centred=True)),
    ),
    Pass(
        "fuse_rmsnorm",
        "Turn each RMSNorm into RMS_NORM where the target has it, or else its shortest chain.",
        *(Normalisation(centred=False), ExistingRmsNorm(centred=False)),
    ),
    Pass(
        "fuse_mul_with_rmsnorm",
        "Fold a constant scale after an RMS_NORM into its gamma.",
        ScaleIntoRmsNorm,
    ),
]
