"""Moves uint8 tensors as int8, for a runtime that has only those kernels."""

from circlepass.ir import DType, Node, Quantization, Value
from circlepass.ops import MOVEMENT, data, data_inputs
from circlepass.rewrite import Numbers, Patch
from circlepass.rewrite.workaround import Workaround

_OFFSET = 128


class MovedAsInt8(Workaround):
    """Move a quantized uint8 tensor as int8, between two QUANTIZEs that keep every value."""

    name = "move_uint8_as_int8"
    roots = MOVEMENT
    numbers = Numbers.QUANTIZED

    def lower(self, op: Patch, node: Node) -> list[Value] | None:
        moved, scheme = data_inputs(node), data(node).quantization
        if scheme is None or not scheme.per_tensor or node.activation:
            return None
        tensors = [each for each in (*node.inputs, *node.outputs) if each.dtype is DType.UINT8]
        if not moved or any(each not in tensors for each in (*moved, *node.outputs)):
            return None
        if any(each.quantization != scheme for each in tensors):
            return None
        shifted = Quantization.of(scheme.scale, scheme.zero_point - _OFFSET)

        def like(value: Value) -> Value:
            return Value(DType.INT8, value.shape, None, shifted)

        def signed(value: Value) -> Value:
            if (stored := value.array) is not None:
                return op.constant(stored.astype(int) - _OFFSET, DType.INT8, shifted)
            return op.QUANTIZE(value, like=like(value))

        sources = {each: signed(each) for each in dict.fromkeys(node.inputs) if each in tensors}
        operands = [sources.get(each, each) for each in node.inputs]
        results = op.node(node.op, operands, node.options, [*map(like, node.outputs)]).outputs
        return [op.QUANTIZE(new, like=old) for new, old in zip(results, node.outputs, strict=True)]
