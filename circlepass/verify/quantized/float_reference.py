"""The float reference of an integer model: de-quantized weights, the same clamps, no rounding."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Array, DType, Graph, Model, Node, Value
from circlepass.ir.constants import dense_elements, dequantized
from circlepass.ir.copying import copy_model
from circlepass.ops import LAYERS, MEASURES, Builder, data
from circlepass.ops.integer_kernels import SHARE_A_SCALE, ignores_scales

_QUANTIZED_TYPES = DType.INT8, DType.UINT8, DType.INT16
_CONVERSIONS = "QUANTIZE", "DEQUANTIZE"


def is_int_activation(value: Value) -> bool:
    """Whether it is an 8-bit or 16-bit tensor that is computed, and stands for real numbers."""
    scheme = value.quantization
    return (
        value.dtype in _QUANTIZED_TYPES
        and value.buffer is None
        and scheme is not None
        and scheme.per_tensor
        and 0 < scheme.scale[0] < np.inf
    )


def integer_values(graph: Graph) -> set[Value]:
    """The values that integer arithmetic has a part in."""
    found = set(filter(is_int_activation, graph.values))
    for node in graph.nodes:
        is_fed = node.op not in MEASURES and not found.isdisjoint(node.inputs)
        if is_fed or any(map(integer_values, node.subgraphs)):
            found.update(node.outputs)
    return found


def float_reference(model: Model) -> Model:
    """Build the float reference. It takes the same inputs, and gives reals for quantized outputs.

    An operator with state, or one that reads quantized values as plain integers, stays as it is.
    """
    model = copy_model(model)
    called = {graph for node in model.nodes() for graph in node.subgraphs}
    for graph in model.graphs:
        widening = _Widening(graph)
        outputs = {
            v: widening.quantized(v) if graph in called else widening.real(v) for v in graph.outputs
        }
        for position, node in enumerate(widening.op.nodes):
            graph.add(node, position)
        graph.set_interface(graph.inputs, [outputs[value] for value in graph.outputs])
        for signature in (each for each in model.signatures if each.graph is graph):
            # In some files a signature names inner tensors.
            graph.spare += [value for _, value in (*signature.inputs, *signature.outputs)]
            signature.outputs = [(key, outputs.get(v, v)) for key, v in signature.outputs]
    model.spare, model.metadata = [], []
    return model


class _Widening:
    """Takes the nodes out of a graph, and collects their float equivalents in `op`."""

    def __init__(self, graph: Graph) -> None:
        self.op = Builder()
        self._reals: dict[Value, Value] = {}
        self._unrounded: set[Value] = set()
        """The quantized tensors that nothing computes any more."""
        for node in graph.nodes:
            graph.remove(node)
            if operands := self._real_operands(node):
                self._widen(node, operands)
            else:
                node.inputs = [*map(self.quantized, node.inputs)]
                self.op.nodes.append(node)

    def real(self, value: Value) -> Value:
        if is_int_activation(value) and value not in self._reals:
            self._reals[value] = self._add("DEQUANTIZE", value, _float_like(value))
        return self._reals.get(value, value)

    def quantized(self, value: Value) -> Value:
        if value in self._unrounded:
            self._unrounded.remove(value)
            self._add("QUANTIZE", self._reals[value], value)
        return value

    def _add(self, op: str, source: Value, result: Value) -> Value:
        self.op.nodes.append(Node(op, [source], [result]))
        return result

    def _real_operands(self, node: Node) -> list[Value] | None:
        if not _is_real_arithmetic(node):
            return None
        stored = {v: _numbers(node, v) for v in node.inputs if v.buffer and _is_quantized(node, v)}
        constants = {v: Value.constant(each) for v, each in stored.items() if each is not None}
        if len(constants) < len(stored):
            return None
        return [constants.get(value) or self.real(value) for value in node.inputs]

    def _widen(self, node: Node, operands: list[Value]) -> None:
        quantized = [value for value in node.outputs if is_int_activation(value)]
        reals = {value: _float_like(value) for value in quantized}
        results = [reals.get(value, value) for value in node.outputs]
        if node.op in _CONVERSIONS:
            self.op.nodes.append(Node("MUL", [operands[0], self.op.constant(1.0)], results))
        else:
            self.op.nodes.append(Node(node.op, operands, results, node.options))
        for value, real in reals.items():
            if node.op not in SHARE_A_SCALE:
                low, high = real_range(value)
                real = self.op.MINIMUM(self.op.MAXIMUM(real, low, like=real), high, like=real)
            self._reals[value] = real
        self._unrounded.update(quantized)


def real_range(value: Value) -> tuple[float, float]:
    limits = np.iinfo(value.dtype.numpy or np.int8)
    ends = dequantized(np.array([limits.min, limits.max]), value.quantization)
    assert ends is not None
    return float(ends[0]), float(ends[1])


def _float_like(value: Value) -> Value:
    return Value(DType.FLOAT32, value.shape)


def _is_real_arithmetic(node: Node) -> bool:
    values = [value for value in (*node.inputs, *node.outputs) if value]
    quantized = [value for value in values if value.is_quantized or value.dtype in _QUANTIZED_TYPES]
    computed = [value for value in quantized if not value.buffer]
    if not any(map(is_int_activation, quantized)) or not all(map(is_int_activation, computed)):
        return False
    if not node.is_pure or node.subgraphs or ignores_scales(node) or node.option("weights_format"):
        return False
    if node.op.startswith("GATHER") and node.inputs[1] in quantized:
        return False
    return node.op not in SHARE_A_SCALE or all(value.is_quantized for value in quantized)


def _is_quantized(node: Node, stored: Value) -> bool:
    return stored.is_quantized or stored.dtype in _QUANTIZED_TYPES or _is_bias(node, stored)


def _is_bias(node: Node, stored: Value) -> bool:
    return node.op in LAYERS and stored is node.input(3 if node.op == "TRANSPOSE_CONV" else 2)


def _numbers(node: Node, stored: Value) -> Array | None:
    quantized = dense_elements(stored)
    if quantized is None or not _is_bias(node, stored) or stored.dtype.is_float:
        return dequantized(quantized, stored.quantization)
    # The kernels add a bias to the sum of products as it is, whatever scale it declares.
    source, weights = data(node).quantization, node.inputs[1].quantization
    if source is None or weights is None or weights.scale.size not in (1, quantized.size):
        return None
    return np.asarray(quantized * weights.scale.astype(np.float64) * source.scale[0], np.float32)
