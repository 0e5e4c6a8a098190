"""Turns a / sqrt(b) into a * rsqrt(b), and 1 / sqrt(b) into rsqrt(b)."""

from circlepass.analysis.downstream import require_free_rounding
from circlepass.analysis.ranges import lower_bound
from circlepass.ir import DType
from circlepass.ir.constants import dequantized
from circlepass.patterns import Expr, Patch, Pattern, Value, ops, require
from circlepass.rewrite import Numbers, Pass, Stage

_SMALLEST_EPSILON = 1e-30
_TOLERANCE = 1e-5
"""Under most scales, no quantized value stands for exactly 1."""
_AT_ZERO = "where no epsilon is under the root, a root of 0 gives NaN in XNNPACK, not infinity"


class DivisionByRoot(Pattern):
    stage = Stage.SIMPLIFY

    def __init__(self, lossy: str | None = None) -> None:
        self.lossy = lossy

    def pattern(self, a: Expr, b: Expr) -> Expr:
        return ops.DIV(a, ops.SQRT(b)).where(dtype="float32")

    def replacement(self, op: Patch, a: Value, b: Value) -> Value | None:
        division, inverse = op.root, op.RSQRT(b)
        if a is division.inputs[1]:
            return None
        if not self.lossy:
            is_guarded = lower_bound(b) >= _SMALLEST_EPSILON
            require(is_guarded, "no epsilon keeps this from 0, where XNNPACK's RSQRT gives NaN", b)
            require_free_rounding(division.output)
        is_reciprocal = a.size == 1 and a.scalar == 1 and not division.activation
        if is_reciprocal and b.shape is not None and b.shape == division.output.shape:
            return inverse
        return op.MUL(a, inverse, fused_activation_function=op.take_activation(division))


class ReciprocalRoot(DivisionByRoot):
    is_speculative = True

    def pattern(self, a: Expr, b: Expr) -> Expr:
        return super().pattern(a.where(size=1, scalar=1), b)


class QuantizedReciprocalRoot(Pattern):
    stage = Stage.SIMPLIFY
    numbers = Numbers.QUANTIZED
    shares = True
    lossy = "the quantized result is rounded as the RSQRT kernel does it, not as SQRT and DIV"

    def pattern(self, one: Expr, x: Expr) -> Expr:
        return ops.DIV(one.where(_is_quantized_one), ops.SQRT(x))

    def replacement(self, op: Patch, x: Value) -> Value:
        for value in (x, op.root.output):
            require(_suits_rsqrt(value), "RSQRT has no kernel for this quantization", value)
        return op.RSQRT(x, like=op.root.output)


def _is_quantized_one(value: Value) -> bool:
    integers = value.array if value.dtype in (DType.INT8, DType.INT16) else None
    numbers = dequantized(integers, value.quantization)
    return numbers is not None and bool((abs(numbers - 1) <= _TOLERANCE).all())


def _suits_rsqrt(value: Value) -> bool:
    scheme = value.quantization
    if scheme is None or not scheme.per_tensor:
        return False
    return value.dtype is DType.INT8 or not scheme.zero_point.any()


PASSES = [
    Pass(
        "transform_sqrt_div_to_rsqrt_mul",
        "Turn a DIV by a SQRT into a MUL by an RSQRT.",
        *(DivisionByRoot(), DivisionByRoot(_AT_ZERO)),
    ),
    Pass(
        "fuse_rsqrt",
        "Turn 1 / SQRT(x) into RSQRT(x).",
        *(ReciprocalRoot(), ReciprocalRoot(_AT_ZERO), QuantizedReciprocalRoot),
    ),
]
