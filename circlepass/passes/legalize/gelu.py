"""GELU for runtimes that lack it."""

from collections.abc import Sequence
from math import sqrt

from circlepass.ir import Activation
from circlepass.ops import GELU_BEND, GELU_SLOPE
from circlepass.passes.legalize.erf import ERF_SERIES, odd_polynomial
from circlepass.passes.legalize.tables import tables
from circlepass.patterns import Expr, Node, Patch, Value, ops
from circlepass.rewrite import Lowering, Pass


def _rescaled(odd_series: Sequence[float], scale: float) -> tuple[float, ...]:
    """The series of f(scale * x), from that of f(x)."""
    return tuple(c * scale ** (2 * n + 1) for n, c in enumerate(odd_series))


# Both gates are (1 + tanh(u)) / 2, which is sigmoid(2u).
_TANH_GATE = (2 * GELU_SLOPE, 2 * GELU_SLOPE * GELU_BEND)
_EXACT_GATE = tuple(2 * c for c in _rescaled(ERF_SERIES, sqrt(0.5)))

_TANH_REACH, _EXACT_REACH = 16.0, 8.0
"""Past these the gates are exactly 0 or 1, and x is clamped. The exact series would pass 4e26 when
x is near 500, and from that size XNNPACK's sigmoid for AVX-512 gives NaN."""


class GeluByErf(Lowering):
    def pattern(self, x: Expr) -> Expr:
        return ops.GELU(x.where(dtype="float32")).named("gelu")

    def replacement(self, op: Patch, x: Value, gelu: Node) -> Value | None:
        if gelu.option("approximate"):
            return None
        return op.MUL(op.MUL(x, 0.5), op.ADD(op.call("CUSTOM:Erf", op.MUL(x, sqrt(0.5))), 1))


class GeluBySigmoid(GeluByErf):
    def replacement(self, op: Patch, x: Value, gelu: Node) -> Value:
        is_tanh = gelu.option("approximate")
        gate, reach = (_TANH_GATE, _TANH_REACH) if is_tanh else (_EXACT_GATE, _EXACT_REACH)
        clamped = op.MUL(x, 1 / reach, fused_activation_function=Activation.RELU_N1_TO_1)
        return op.MUL(x, op.LOGISTIC(odd_polynomial(op, clamped, _rescaled(gate, reach))))


PASSES = [
    Pass(
        "decompose_gelu",
        "Lower GELU: the tanh variant exactly, the exact one within 2e-6 or with the target's "
        "Erf, and an 8-bit one to a table.",
        GeluByErf,
        GeluBySigmoid,
        *tables("GELU"),
    )
]
