"""Casts after which a value is what it was."""

from __future__ import annotations

import numpy as np

from circlepass.ir import DType, Node, Value
from circlepass.rewrite import Numbers, Pass, Patch, Rule
from circlepass.rewrite.views import passed_on


class NeedlessCast(Rule):
    """To the same type, or back from one that holds every value of the first."""

    roots = ("CAST",)
    numbers = Numbers.QUANTIZED
    shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        source, result = node.inputs[0], node.output
        inner = source.made_by("CAST")
        if inner and source.dtype is not result.dtype and _holds(source.dtype, result.dtype):
            source = inner.inputs[0]
        if source.dtype is not result.dtype or source.sparsity:
            return None
        if source.quantization != result.quantization and not result.dtype.is_float:
            return None
        return passed_on(op, source, result)


def _holds(wide: DType, narrow: DType) -> bool:
    if wide.numpy is None or narrow.numpy is None:
        return False
    # numpy calls int64 to float64 safe, which it is not.
    return np.can_cast(narrow.numpy, wide.numpy) and narrow not in (DType.INT64, DType.UINT64)


PASSES = [
    Pass(
        "remove_unnecessary_cast",
        "Remove a CAST to the same type, and two that widen and then narrow again.",
        NeedlessCast,
    ),
]
