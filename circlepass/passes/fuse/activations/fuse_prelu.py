"""PRELU, in the spellings that exporters give its two parts."""

from collections.abc import Iterable

import numpy as np

from circlepass.ir import DYNAMIC
from circlepass.patterns import (
    Expr,
    Node,
    Patch,
    Pattern,
    Value,
    absolute,
    factor,
    minimum,
    relu,
    require,
)
from circlepass.rewrite import MatchFailure, Pass
from circlepass.rewrite.patch import Context


class Prelu(Pattern):
    label = "PRELU"
    roots = ("ADD", "SUB")

    def pattern(self, x: Expr, slope: Expr) -> Expr:
        below_zero = minimum(x, 0) | (x - absolute(x)) / 2 | -relu(-x)
        return relu(x) + factor(slope) * below_zero

    def replacement(self, op: Patch, x: Value, slope: Value) -> Value | None:
        keeps_shape = x.shape == op.root.output.shape
        require(keeps_shape, "a constant broadcasts the result to a larger shape")
        require(x.rank in (1, 2, 3, 4), "PRELU takes ranks from 1 to 4", x)
        if slope.size == 1:  # Older kernels misread one slope for several channels.
            channels = x.dims[-1]
            slope = op.constant(np.full(1 if channels == DYNAMIC else channels, slope.scalar))
        return op.activated(op.PRELU(x, slope))


class PreluAsInLuci(Prelu):
    """luci gives a Circle file PRELU even for one slope."""

    def patches(self, context: Context, node: Node) -> Iterable[Patch | MatchFailure]:
        return super().patches(context, node) if context.model.format == "circle" else ()

    def replacement(self, op: Patch, x: Value, slope: Value) -> Value | None:
        if slope.size != 1 or x.rank not in (1, 2, 3, 4):
            return None
        return op.activated(op.PRELU(x, [slope.scalar]))


class LeakyRelu(Prelu):
    def replacement(self, op: Patch, x: Value, slope: Value) -> Value | None:
        if slope.size != 1:
            return None
        return op.activated(op.LEAKY_RELU(x, alpha=slope.scalar))


PASSES = [
    Pass(
        "fuse_prelu",
        "Turn the usual forms of max(x, 0) + alpha * min(x, 0) into PRELU or LEAKY_RELU.",
        PreluAsInLuci,
        LeakyRelu,
        Prelu,
    )
]
