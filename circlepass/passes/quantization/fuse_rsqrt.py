"""1 / SQRT(x) becomes RSQRT(x)."""

from __future__ import annotations

from circlepass.ir import DType, Node, Value
from circlepass.ops import dequantized
from circlepass.passes.arithmetic.transform_sqrt_div import DivisionByAnyRoot, DivisionByRoot
from circlepass.rewrite import Numbers, Pass, Patch, Rule

_TOLERANCE = 1e-5
"""No code stands for exactly 1 under most scales."""


class ReciprocalRoot(Rule):
    """A rule for any float dividend, held to the dividend 1."""

    roots = ("DIV",)
    shrinks = True

    def __init__(self, division: DivisionByRoot) -> None:
        self._division, self.lossy = division, division.lossy

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        return self._division.rewrite(op, node) if node.inputs[0].size == 1 else None


class QuantizedReciprocalRoot(Rule):
    roots = ("DIV",)
    numbers = Numbers.QUANTIZED
    shares = True
    lossy = "the quantized result is rounded as the RSQRT kernel does it, not as SQRT and DIV"

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        one, divisor = node.inputs
        root = divisor.made_by("SQRT")
        if root is None or node.output.dtype not in (DType.INT8, DType.INT16):
            return None
        x, codes = root.inputs[0], one.array
        if codes is None or not all(map(_suits_rsqrt, (x, node.output))):
            return None
        numbers = dequantized(codes, one.quantization)
        if numbers is None or (abs(numbers - 1) > _TOLERANCE).any():
            return None
        return op.RSQRT(x, like=node.output)


def _suits_rsqrt(value: Value) -> bool:
    scheme = value.quantization
    if scheme is None or not scheme.per_tensor:
        return False
    return value.dtype is DType.INT8 or not scheme.zero_point.any()


PASSES = [
    Pass(
        "fuse_rsqrt",
        "Turn 1 / SQRT(x) into RSQRT(x).",
        ReciprocalRoot(DivisionByRoot()),
        ReciprocalRoot(DivisionByAnyRoot()),
        QuantizedReciprocalRoot,
    ),
]
