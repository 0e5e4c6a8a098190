"""Erf and Erfc in builtins that every target has and XNNPACK keeps in one partition."""

from collections.abc import Sequence

from circlepass.ir import Activation, DType
from circlepass.ops import ERF, ERFC
from circlepass.patterns import Expr, Patch, Value, ops
from circlepass.rewrite import Lowering, Pass

ERF_SERIES = (
    1.12837932,
    0.102768051,
    -1.89061999e-4,
    -6.22296218e-4,
    8.85813102e-5,
    -5.81927663e-6,
    1.50217845e-7,
)
"""P in erf(x) = tanh(x * P(x²)), a minimax fit within 8e-8. P stays positive and grows without
bound, so x needs no clamp: even an overflow ends in tanh(±inf)."""

_TAIL_SERIES = (
    -1.26555136,
    0.999733824,
    0.386865691,
    -0.0167593717,
    0.307719846,
    -0.956626373,
    0.726598004,
    -0.181980881,
)
"""Q in erfc(|x|) = t * exp(Q(t) - x²), t = 2 / (2 + |x|), within 7e-7 of its own size."""

_STEEP = 1e30


def polynomial(op: Patch, x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = op.MUL(x, coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = op.MUL(op.ADD(total, coefficient), x)
    return op.ADD(total, coefficients[0])


def odd_polynomial(op: Patch, x: Value, coefficients: Sequence[float]) -> Value:
    return op.MUL(polynomial(op, op.MUL(x, x), coefficients), x)


class Erf(Lowering):
    def pattern(self, x: Expr) -> Expr:
        return ops(*ERF)(x)

    def replacement(self, op: Patch, x: Value) -> Value:
        if op.context.target.precision is DType.FLOAT32:
            return op.TANH(odd_polynomial(op, x, ERF_SERIES))
        # In x / 4, since the last coefficients are too small for float16.
        series = [each * 4 ** (2 * power + 1) for power, each in enumerate(ERF_SERIES)]
        return op.TANH(odd_polynomial(op, op.MUL(x, 1 / 4), series))


class Erfc(Lowering):
    """This avoids 1 - erf: whoever calls erfc wants the digits of its tail."""

    def pattern(self, x: Expr) -> Expr:
        return ops(*ERFC)(x)

    def replacement(self, op: Patch, x: Value) -> Value:
        t = op.DIV(2, op.ADD(op.ABS(x), 2))
        tail = op.MUL(t, op.EXP(op.SUB(polynomial(op, t, _TAIL_SERIES), op.MUL(x, x))))
        sign = op.MUL(x, _STEEP, fused_activation_function=Activation.RELU_N1_TO_1)
        if op.context.target.precision is DType.FLOAT16:
            sign = op.SIGN(x)
        return op.ADD(op.SUB(1, sign), op.MUL(sign, tail))


PASSES = [
    Pass(
        "decompose_erf",
        "Lower Erf to 15 builtins and Erfc to 25, within 1e-6.",
        Erf,
        Erfc,
    )
]
