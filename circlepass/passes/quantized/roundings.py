"""QUANTIZE, DEQUANTIZE and FAKE_QUANT operators that change nothing, or that only round."""

from circlepass.ir import DType, Node
from circlepass.ops import PRODUCTS, VIEWS
from circlepass.ops.quantization import quant_params
from circlepass.passes.common.integer_forms import changes_only_sign
from circlepass.passes.common.views import passed_on
from circlepass.patterns import Expr, Patch, Pattern, Value, ops, require
from circlepass.rewrite import Numbers, Pass, Rule, Stage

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


class ChangeOfSign(Rule):
    """A conversion takes in a QUANTIZE beside it that only changes between int8 and uint8."""

    roots = ("DEQUANTIZE", "QUANTIZE")
    numbers = Numbers.QUANTIZED
    shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        middle, result, views = node.input(0), node.output, list[Node]()
        while (view := middle.made_by(*VIEWS)) and view.input(
            0
        ).quantization == middle.quantization:
            middle, views = view.input(0), [view, *views]
        first = middle.made_by("QUANTIZE")
        if first is None or not (changes_only_sign(first) or changes_only_sign(node)):
            return None
        x = first.input(0)
        is_same = quant_params(x) == quant_params(result) is not None
        # Otherwise only uint8 goes, since that is the type for which targets lack kernels.
        if not is_same and (middle.dtype is not DType.UINT8 or x.dtype is DType.UINT8):
            return None
        if node.op == "QUANTIZE" and result.dtype not in _CONVERSIONS.get(x.dtype, ()):
            return None
        for view in views:
            shape = view.output.shape
            x = op.clone(
                view, [x, *view.inputs[1:]], like=Value(x.dtype, shape, None, x.quantization)
            )
        return passed_on(op, x, result) if is_same else op.clone(node, [x], like=result)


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
        *(SameCodes, ChangeOfSign, QuantizedTwice),
    ),
]
