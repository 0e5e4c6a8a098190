"""Removes casts after which a value is what it was."""

import numpy as np

from circlepass.ir import DType
from circlepass.passes.common.views import passed_on
from circlepass.patterns import Expr, Patch, Pattern, Value, ops, require
from circlepass.rewrite import Numbers, Stage


class NeedlessCast(Pattern):
    """Remove a CAST to the same type, and two that widen and then narrow again.

    To the same type, or back from one that holds every value of the first.
    """

    name = "remove_unnecessary_cast"
    stage = Stage.SIMPLIFY
    numbers = Numbers.QUANTIZED
    shares = True

    def pattern(self, x: Expr) -> Expr:
        return ops.CAST(x | ops.CAST(x, ...), ...)

    def replacement(self, op: Patch, x: Value) -> Value | None:
        between, result = op.root.inputs[0], op.root.output
        if x.dtype is not result.dtype or x.sparsity:
            return None
        is_exact = between is x or _holds(between.dtype, x.dtype)
        require(is_exact, "this type cannot hold every value of the first", between)
        is_same = x.quantization == result.quantization or x.dtype.is_float
        require(is_same, "the quantization would change")
        return passed_on(op, x, result)


def _holds(wide: DType, narrow: DType) -> bool:
    if wide.numpy is None or narrow.numpy is None:
        return False
    # numpy calls int64 to float64 safe, which it is not.
    return np.can_cast(narrow.numpy, wide.numpy) and narrow not in (DType.INT64, DType.UINT64)
