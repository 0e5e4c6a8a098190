"""QUANTIZE, DEQUANTIZE and FAKE_QUANT operators that change nothing, or that only round."""

from circlepass.ir import DType
from circlepass.ops import PRODUCTS
from circlepass.passes.common.views import passed_on
from circlepass.patterns import Expr, Patch, Pattern, Value, ops, require
from circlepass.rewrite import Numbers, Pass, Stage

_INTEGERS = (DType.INT8, DType.UINT8, DType.INT16)

_CONVERSIONS = {
    DType.FLOAT32: _INTEGERS,
    DType.INT8: (DType.INT8, DType.UINT8),
    DType.UINT8: (DType.INT8, DType.UINT8),
    DType.INT16: (DType.INT8, DType.INT16, DType.INT32),
}
"""What QUANTIZE can make of each type, in every release of the runtime."""


class _Rounding(Pattern):
    stage = Stage.SIMPLIFY
    numbers = Numbers.QUANTIZED
    shares = True


def _is_per_tensor(value: Value) -> bool:
    return value.quantization is not None and value.quantization.per_tensor


class SameCodes(_Rounding):
    """A QUANTIZE that gives back the quantized values that went in."""

    def pattern(self, x: Expr) -> Expr:
        integers = x.where(lambda v: v.dtype in _INTEGERS and _is_per_tensor(v) and not v.sparsity)
        return ops.QUANTIZE(ops.DEQUANTIZE(integers) | integers)

    def replacement(self, op: Patch, x: Value) -> Value | None:
        result = op.root.output
        is_same = (x.dtype, x.quantization) == (result.dtype, result.quantization)
        return passed_on(op, x, result) if is_same else None


class QuantizedTwice(_Rounding):
    lossy = "the first of two QUANTIZE operators no longer rounds and clamps"

    def pattern(self, x: Expr) -> Expr:
        return ops.QUANTIZE(ops.QUANTIZE(x))

    def replacement(self, op: Patch, x: Value) -> Value:
        result = op.root.output
        is_plain = _is_per_tensor(result) and (x.dtype.is_float or _is_per_tensor(x))
        has_kernel = result.dtype in _CONVERSIONS.get(x.dtype, ())
        require(is_plain and has_kernel, "no QUANTIZE kernel does the work of both")
        return op.QUANTIZE(x, like=result)


class RoundTrip(_Rounding):
    lossy = "values are no longer rounded and clamped by QUANTIZE"

    def pattern(self, x: Expr) -> Expr:
        return ops.DEQUANTIZE(ops.QUANTIZE(x))

    def replacement(self, op: Patch, x: Value) -> Value:
        if x.dtype is DType.FLOAT32:
            return passed_on(op, x, op.root.output)
        require(x.dtype in _INTEGERS, "DEQUANTIZE has no kernel for this type", x)
        return op.DEQUANTIZE(x, like=op.root.output)


class FirstOfTwoRoundTrips(_Rounding):
    """Mixed precision leaves two behind a product: one for its own type, one for its user's."""

    lossy = "the result of a product is rounded once instead of twice"

    def pattern(self, x: Expr) -> Expr:
        product = x.where(lambda v: v.dtype.is_float and v.made_by(*PRODUCTS))
        second = ops.QUANTIZE(ops.DEQUANTIZE(ops.QUANTIZE(product)))
        return second.where(lambda v: any(user.op == "DEQUANTIZE" for user in v.users))

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.QUANTIZE(x, like=op.root.output)


class FakeQuant(_Rounding):
    lossy = "values are no longer rounded and clamped by FAKE_QUANT"

    def pattern(self, x: Expr) -> Expr:
        return ops.FAKE_QUANT(x, ...)

    def replacement(self, op: Patch, x: Value) -> Value:
        return passed_on(op, x, op.root.output)


PASSES = [
    Pass("remove_fakequant", "Remove every FAKE_QUANT.", FakeQuant),
    Pass(
        "remove_qdq_for_mpo",
        "Of two QUANTIZE and DEQUANTIZE pairs after a matrix product, remove the first.",
        FirstOfTwoRoundTrips,
    ),
    Pass("remove_quantdequant", "Remove a QUANTIZE and the DEQUANTIZE after it.", RoundTrip),
    Pass(
        "remove_redundant_quantize",
        "Remove a QUANTIZE that changes nothing and, when named, the first of two in a row.",
        *(SameCodes, QuantizedTwice),
    ),
]
