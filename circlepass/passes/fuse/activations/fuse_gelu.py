"""GELU, however it is spelt. A formula of one value matches any chain that computes it."""

from circlepass.ir import Activation, DType
from circlepass.ops import GELU_BEND, GELU_SLOPE
from circlepass.passes.common.function_rule import RoundedInto
from circlepass.patterns import Expr, Patch, Pattern, Value, erf, sqrt, tanh
from circlepass.rewrite import Numbers, Pass
from circlepass.rewrite.weights import scale_next_layer

_SATURATED = 32
"""The sigmoid is 1 from here on. Its argument is clamped, since with AVX-512 XNNPACK gives NaN past
4e26."""


class ExactGelu(Pattern):
    label = "GELU"

    def pattern(self, x: Expr) -> Expr:
        return 0.5 * x * (1 + erf(x / sqrt(2)))

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.GELU(x, approximate=False)


class TanhGelu(Pattern):
    label = "GELU"

    def pattern(self, x: Expr) -> Expr:
        return 0.5 * x * (1 + tanh(GELU_SLOPE * (x + GELU_BEND * x**3)))

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.GELU(x, approximate=True)


class DoubledGelu(Pattern):
    """What is left when an exporter folds the 0.5 into the next layer."""

    label = "GELU"

    def __init__(self, gelu: ExactGelu | TanhGelu) -> None:
        self.gelu = gelu

    def pattern(self, x: Expr) -> Expr:
        return 2 * self.gelu.pattern(x)

    def replacement(self, op: Patch, x: Value) -> Value | None:
        doubled, gelu = op.root.output, self.gelu.replacement(op, x)
        scalings = [user for user in doubled.users if user.op in ("MUL", "DIV")]
        if any(value.is_const for user in scalings for value in user.inputs):
            return None  # The chain goes on, and is judged where it ends.
        return None if scale_next_layer(op, doubled, gelu, 2) else op.MUL(gelu, 2)


class HalfGelu(Pattern):
    label = "GELU"
    numbers = Numbers.EXACT
    lossy = "in float16, XNNPACK's GELU is off by 0.05% of a large input, even where it should be 0"

    def __init__(self, gelu: ExactGelu | TanhGelu) -> None:
        self.gelu = gelu

    def pattern(self, x: Expr) -> Expr:
        return self.gelu.pattern(x)

    def replacement(self, op: Patch, x: Value) -> Value | None:
        return self.gelu.replacement(op, x) if x.dtype is DType.FLOAT16 else None


class QuadraticLookalike(Pattern):
    """With x² for x³ it is no GELU, but 0.5 * (1 + tanh(u)) is still sigmoid(2u)."""

    label = "the x² variant of GELU"
    is_speculative = True

    def pattern(self, x: Expr) -> Expr:
        return 0.5 * x * (1 + tanh(GELU_SLOPE * (x + GELU_BEND * x**2)))

    def replacement(self, op: Patch, x: Value) -> Value:
        slope = 2 * GELU_SLOPE / _SATURATED
        gain = op.ADD(op.MUL(x, slope * GELU_BEND), slope)
        clamped = op.MUL(x, gain, fused_activation_function=Activation.RELU_N1_TO_1)
        return op.MUL(x, op.LOGISTIC(op.MUL(clamped, _SATURATED)))


EXACT, TANH = ExactGelu(), TanhGelu()
DOUBLED = DoubledGelu(EXACT), DoubledGelu(TANH)

PASSES = [
    Pass(
        "fuse_gelu",
        "Turn each chain that computes GELU, however it is written, into one GELU.",
        *(EXACT, TANH, *DOUBLED, QuadraticLookalike, HalfGelu(EXACT), HalfGelu(TANH)),
        RoundedInto("GELU"),
    ),
    Pass(
        "replace_with_fc_gelu_fc",
        "Recover a GELU whose constants were folded into the layers on both sides.",
        *DOUBLED,
    ),
]
