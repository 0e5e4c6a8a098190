"""A function of 8-bit codes. Its kernel is itself a table of 256, so a GATHER gives the same."""

import numpy as np

from circlepass.ir import DType, Quantization
from circlepass.ops import compute
from circlepass.patterns import Expr, Node, Patch, Value, ops
from circlepass.rewrite import Decomposition, MatchFailure, Numbers, Pass


class ByTable(Decomposition):
    numbers = Numbers.QUANTIZED
    position_type = DType.INT32

    def __init__(self, *functions: str) -> None:
        self._functions = functions

    def pattern(self, x: Expr) -> Expr:
        codes = x.where(lambda value: value.dtype is not DType.FLOAT32)
        return ops(*self._functions)(codes).named("node")

    def replacement(self, op: Patch, x: Value, node: Node) -> Value | None:
        before, after = x.quantization, node.output.quantization
        if x.dtype.bits != 8 or not (before and before.per_tensor and after and after.per_tensor):
            reason = f"no plainer operators give {node.kind}'s results on {x.dtype.name.lower()}"
            raise MatchFailure(reason, x)
        limits = np.iinfo(np.int8 if x.dtype is DType.INT8 else np.uint8)
        steps = np.arange(limits.min, limits.max + 1) - before.zero_point[0]
        with np.errstate(all="ignore"):
            real = compute(node.op, node.options, steps * float(before.scale[0])) / after.scale[0]
        # LOG's kernel gives the lowest code for what is not positive.
        real = np.where(np.isnan(real), -np.inf, real)
        codes = np.clip(np.rint(real) + after.zero_point[0], limits.min, limits.max)
        positions = self.positions(op, x, before)
        return positions and op.GATHER(
            op.constant(codes, x.dtype, after), positions, like=node.output
        )

    def positions(self, op: Patch, x: Value, scheme: Quantization) -> Value | None:
        codes = op.CAST(x, like=Value(self.position_type, x.shape))
        return op.ADD(codes, 128) if x.dtype is DType.INT8 else codes


class ByWideTable(ByTable):
    """For where a CAST to int32 would take a code for the number that it stands for."""

    position_type = DType.INT64


class ByUnsignedTable(ByTable):
    """For where CAST takes no int8."""

    def positions(self, op: Patch, x: Value, scheme: Quantization) -> Value | None:
        if x.dtype is not DType.INT8:
            return None
        shifted = Quantization.of(scheme.scale, scheme.zero_point[0] + 128)
        unsigned = op.QUANTIZE(x, like=Value(DType.UINT8, x.shape, None, shifted))
        return super().positions(op, unsigned, shifted)


def tables(*functions: str) -> list[ByTable]:
    return [kind(*functions) for kind in (ByTable, ByWideTable, ByUnsignedTable)]


PASSES = [
    Pass(
        "decompose_exp_and_log",
        "Turn an 8-bit EXP or LOG into a GATHER from a table.",
        *tables("EXP", "LOG"),
        suits=lambda target: target.is_chosen,
    )
]
