"""x + 0, x - 0, x * 1 and x / 1."""

from circlepass.analysis.downstream import shows_sign_of_zero
from circlepass.ir import DType, Node, Value
from circlepass.ops import CLAMPS, COMMUTATIVE
from circlepass.rewrite import Numbers, Pass, Patch, Rule


class RemoveIdentity(Rule):
    numbers = Numbers.EXACT

    def __init__(self, neutral: float, *roots: str) -> None:
        self.neutral, self.roots = neutral, roots

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        x, constant = node.inputs
        if node.op in COMMUTATIVE and constant.scalar != self.neutral:
            x, constant = constant, x
        result = node.output
        if constant.scalar != self.neutral or x.shape != result.shape:
            return None
        if x.is_const and result.is_visible:
            return None  # XNNPACK never writes an output that a DEQUANTIZE of constants makes.
        if x.shape is None and constant.shape:
            return None  # The constant may broadcast x.
        if x.dtype.is_float and self.neutral == 0 and shows_sign_of_zero(result):
            return None
        if x.made_by("SELECT", "SELECT_V2") and any(n.op == "SOFTMAX" for n in result.users):
            return None  # LiteRT's own kernel makes -inf finite, so a masked row is not NaN.
        if node.activation in CLAMPS and x.dtype is DType.FLOAT32:
            return op.activated(x)
        return x


PASSES = [
    Pass(
        "remove_unnecessary_add",
        "Remove an ADD or SUB of zeros that do not broadcast the other operand.",
        RemoveIdentity(0, "ADD", "SUB"),
    ),
    Pass(
        "remove_unnecessary_mul",
        "Remove a MUL by ones that do not broadcast the other operand.",
        RemoveIdentity(1, "MUL"),
    ),
    Pass(
        "remove_unnecessary_div",
        "Remove a DIV by ones that do not broadcast the other operand.",
        RemoveIdentity(1, "DIV"),
    ),
]
