"""Lowers a function of 8-bit values to a GATHER. Its kernel is itself a table of 256."""

from circlepass.analysis.simulation import unrounded
from circlepass.ir import DType
from circlepass.ops.quantization import quant_params
from circlepass.passes.common.integer_forms import POSITIONS, Positions, look_up
from circlepass.patterns import Expr, Node, Patch, Value, ops
from circlepass.rewrite import Lowering, MatchFailure, Numbers, Pass


class ByTable(Lowering):
    numbers = Numbers.QUANTIZED

    def __init__(self, positions: Positions, *functions: str) -> None:
        self._positions, self._functions = positions, functions

    def pattern(self, x: Expr) -> Expr:
        integers = x.where(lambda value: value.dtype is not DType.FLOAT32)
        return ops(*self._functions)(integers).named("node")

    def replacement(self, op: Patch, x: Value, node: Node) -> Value | None:
        before, after = quant_params(x), quant_params(node.output)
        if before is None or after is None or before.is_wide:
            reason = f"no simpler operators give {node.kind}'s results on {x.dtype.name.lower()}"
            raise MatchFailure(reason, x)
        numbers = unrounded([node], {x: before.numbers(before.all_values())})[node.output]
        return look_up(op, x, after.nearest(numbers), node.output, self._positions)


def tables(*functions: str) -> list[ByTable]:
    return [ByTable(positions, *functions) for positions in POSITIONS]


PASSES = [
    Pass(
        "decompose_exp_and_log",
        "Turn an 8-bit EXP or LOG into a GATHER from a table.",
        *tables("EXP", "LOG"),
    )
]
