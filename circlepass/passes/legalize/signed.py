"""Runs operators on uint8, TensorFlow 1's scheme, as int8 for a target that has only those kernels.

Each operator gets a QUANTIZE on both sides. Those between two such operators cancel.
"""

from __future__ import annotations

from circlepass.ir import DType, Node, Value
from circlepass.ops import COMPARISONS, LAYERS, MOVEMENT, RECURRENT, data, names
from circlepass.ops.integer_kernels import fixed_params
from circlepass.ops.quantization import QuantParams, quant_params
from circlepass.passes.common.integer_forms import changes_only_sign, quantized_constant, signed
from circlepass.passes.legalize.symmetric_weights import ShiftedWeights, has_shifted_weights
from circlepass.rewrite import Numbers, Pass, Patch
from circlepass.rewrite.workaround import Workaround

_ROUND_ALIKE = COMPARISONS | names(
    """ADD ARG_MAX ARG_MIN BATCH_TO_SPACE_ND MAXIMUM MAX_POOL_2D MINIMUM MUL REDUCE_MAX REDUCE_MIN
    RESIZE_NEAREST_NEIGHBOR SELECT SELECT_V2 SPACE_TO_BATCH_ND SUB"""
)
"""Their kernels give the same numbers for both types. Others round a half in another direction."""
_NOT_REAL = RECURRENT | names("BITCAST BITWISE_XOR CAST FLOOR_DIV FLOOR_MOD NEG RIGHT_SHIFT SVDF")
"""Their results follow from the stored integers, and so would change with the zero point."""


class _AsInt8(Workaround):
    numbers = Numbers.QUANTIZED

    def takes(self, node: Node) -> bool:
        raise NotImplementedError

    def lower(self, op: Patch, node: Node) -> list[Value] | None:
        tensors = [each for each in (*node.inputs, *node.outputs) if each.dtype is DType.UINT8]
        if not tensors or not all(map(quant_params, tensors)) or changes_only_sign(node):
            return None
        if node.op in _NOT_REAL or node.is_custom or node.subgraphs or not node.is_pure:
            return None
        if node.op in LAYERS and not data(node).dtype is node.output.dtype is DType.UINT8:
            return None
        if (node.op.startswith("GATHER") and node.input(1) in tensors) or not self.takes(node):
            return None
        operands: dict[Value, Value] = {}
        if has_shifted_weights(node):
            operands = ShiftedWeights(node).operands(op, _as_int8(op, data(node)))
        joined = quant_params(node.output) if node.op == "CONCATENATION" else None
        for value in node.inputs:
            if value in tensors and value not in operands:
                operands[value] = _as_int8(op, value, joined)
        op.take_activation(node)
        inputs = [operands.get(each, each) for each in node.inputs]
        likes = [_result_like(node, each) for each in node.outputs]
        results = op.node(node.op, inputs, node.options, likes).outputs
        return [
            op.QUANTIZE(new, like=old) if old in tensors else new
            for new, old in zip(results, node.outputs, strict=True)
        ]


class Moved(_AsInt8):
    roots = MOVEMENT

    def takes(self, node: Node) -> bool:
        return _is_exact(node)


class Exact(_AsInt8):
    roots = _ROUND_ALIKE | LAYERS

    def takes(self, node: Node) -> bool:
        return _is_exact(node)


class Requantized(_AsInt8):
    numbers = Numbers.REQUANTIZED

    def takes(self, node: Node) -> bool:
        return not _is_exact(node)


def _is_exact(node: Node) -> bool:
    if node.op in LAYERS:
        return not has_shifted_weights(node) or ShiftedWeights(node).is_exact
    if node.op == "CONCATENATION":  # Only on uint8 does it rescale.
        return all(each.quantization == node.output.quantization for each in node.inputs)
    return node.op in MOVEMENT or node.op in _ROUND_ALIKE


def _like(value: Value, params: QuantParams) -> Value:
    return Value(params.dtype, value.shape, None, params.quantization)


def _result_like(node: Node, result: Value) -> Value:
    if result.dtype is not DType.UINT8 or not (params := quant_params(result)):
        return result
    return _like(result, fixed_params(node.op, DType.INT8) or signed(params))


def _as_int8(op: Patch, value: Value, wanted: QuantParams | None = None) -> Value:
    own = quant_params(value)
    assert own is not None
    params = signed(wanted or own)
    if (stored := value.array) is not None:
        return quantized_constant(op, own.numbers(stored), params)
    return op.QUANTIZE(value, like=_like(value, params))


PASSES = [
    Pass(
        "move_uint8_as_int8",
        "Move a quantized uint8 tensor as int8, between two QUANTIZEs that keep every value.",
        Moved,
    ),
    Pass(
        "compute_uint8_as_int8",
        "Compute a uint8 operator as int8, where that keeps every value and every weight.",
        Exact,
    ),
    Pass(
        "requantize_uint8_as_int8",
        "Compute a uint8 operator as int8, where that rounds another way. A channel whose weights "
        "do not fit int8 gets a scale of its own.",
        Requantized,
    ),
]
