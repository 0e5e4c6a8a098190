"""Hard swish, however it is spelt."""

from circlepass.passes.common.function_rule import RoundedInto
from circlepass.patterns import Expr, Patch, Pattern, Value, relu6
from circlepass.rewrite import Pass


class HardSwish(Pattern):
    label = "hard swish"

    def pattern(self, x: Expr) -> Expr:
        return x * relu6(x + 3) / 6

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.HARD_SWISH(x)


PASSES = [
    Pass(
        "fuse_hardswish",
        "Turn each chain that computes x * relu6(x + 3) / 6 into HARD_SWISH.",
        *(HardSwish, RoundedInto("HARD_SWISH")),
    )
]
