"""Removes x + 0, x - 0, x * 1 and x / 1."""

from circlepass.analysis.downstream import shows_sign_of_zero
from circlepass.ir import DType
from circlepass.patterns import Expr, Patch, Pattern, Value, constant, ops, require
from circlepass.rewrite import MatchFailure, Numbers, Pass, Stage


class RemoveIdentity(Pattern):
    stage = Stage.SIMPLIFY
    numbers = Numbers.EXACT

    def __init__(self, neutral: float, *kinds: str) -> None:
        self.neutral, self.kinds = neutral, kinds

    def pattern(self, x: Expr) -> Expr:
        return ops(*self.kinds)(x, constant().where(scalar=self.neutral))

    def replacement(self, op: Patch, x: Value) -> Value:
        result = op.root.output
        if x.dtype.is_float and self.neutral == 0:
            require(not shows_sign_of_zero(result), "a later operator tells -0.0 from 0.0")
        if x.made_by("SELECT", "SELECT_V2") and any(n.op == "SOFTMAX" for n in result.users):
            raise MatchFailure("in LiteRT it makes -inf finite, so that a masked row is not NaN")
        return op.activated(x) if x.dtype is DType.FLOAT32 else x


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
