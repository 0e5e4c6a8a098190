"""QUANTIZE, DEQUANTIZE and FAKE_QUANT operators that change nothing, or that only round."""

from __future__ import annotations

from circlepass.ir import DType, Node, Value
from circlepass.rewrite import Numbers, Pass, Patch, Rule
from circlepass.rewrite.views import passed_on

_CODES = (DType.INT8, DType.UINT8, DType.INT16)

_CONVERSIONS = {
    DType.FLOAT32: _CODES,
    DType.INT8: (DType.INT8, DType.UINT8),
    DType.UINT8: (DType.INT8, DType.UINT8),
    DType.INT16: (DType.INT8, DType.INT16, DType.INT32),
}
"""What QUANTIZE can make of each type, in every release of the runtime."""


class _QuantizationRule(Rule):
    numbers = Numbers.QUANTIZED
    shares = True


def _is_per_tensor(value: Value) -> bool:
    return value.quantization is not None and value.quantization.per_tensor


class SameCodes(_QuantizationRule):
    """A QUANTIZE that gives back the codes that went in, directly or through a DEQUANTIZE."""

    roots = ("QUANTIZE",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        source, result = node.inputs[0], node.output
        if widening := source.made_by("DEQUANTIZE"):
            source = widening.inputs[0]
        is_same = (source.dtype, source.quantization) == (result.dtype, result.quantization)
        if not is_same or source.dtype not in _CODES or not _is_per_tensor(source):
            return None
        return None if source.sparsity else passed_on(op, source, result)


class QuantizedTwice(_QuantizationRule):
    roots = ("QUANTIZE",)
    lossy = "the first of two QUANTIZE operators no longer rounds and clamps"

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        inner = node.inputs[0].made_by("QUANTIZE")
        if inner is None or not _is_per_tensor(node.output):
            return None
        source = inner.inputs[0]
        has_kernel = node.output.dtype in _CONVERSIONS.get(source.dtype, ())
        if not has_kernel or not (source.dtype.is_float or _is_per_tensor(source)):
            return None
        return op.clone(node, [source], like=node.output)


class RoundTrip(_QuantizationRule):
    roots = ("DEQUANTIZE",)
    lossy = "values are no longer rounded and clamped by QUANTIZE"

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        quantize = node.inputs[0].made_by("QUANTIZE")
        if quantize is None:
            return None
        source = quantize.inputs[0]
        if source.dtype is DType.FLOAT32:
            return passed_on(op, source, node.output)
        return op.clone(node, [source], like=node.output) if source.dtype in _CODES else None


class FirstOfTwoRoundTrips(_QuantizationRule):
    """Mixed precision leaves two behind a product: one for its own type, one for its user's."""

    roots = ("QUANTIZE",)
    lossy = "the result of a product is rounded once instead of twice"

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        dequantize = node.inputs[0].made_by("DEQUANTIZE")
        first = dequantize and dequantize.inputs[0].made_by("QUANTIZE")
        if not first or not any(user.op == "DEQUANTIZE" for user in node.output.users):
            return None
        product = first.inputs[0]
        if not product.made_by("BATCH_MATMUL", "FULLY_CONNECTED") or not product.dtype.is_float:
            return None
        return op.clone(node, [product], like=node.output)


class FakeQuant(_QuantizationRule):
    roots = ("FAKE_QUANT",)
    lossy = "values are no longer rounded and clamped by FAKE_QUANT"

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        return passed_on(op, node.inputs[0], node.output)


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
