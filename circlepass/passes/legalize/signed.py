"""Runs operators on uint8, TensorFlow 1's scheme, as int8 for a target that has only those kernels.

Each operator gets a QUANTIZE on both sides. Those between two such operators cancel.
"""

from __future__ import annotations

import numpy as np

from circlepass.ir import Array, DType, Node, Quantization, Value
from circlepass.ops import COMPARISONS, LAYERS, MOVEMENT, RECURRENT, data, names
from circlepass.ops.integer_kernels import fixed_params
from circlepass.ops.quantization import QuantParams, quant_params
from circlepass.passes.common.integer_forms import changes_only_sign, quantized_constant, signed
from circlepass.rewrite import Numbers, Pass, Patch, require
from circlepass.rewrite.workaround import Workaround

_ROUND_ALIKE = COMPARISONS | names(
    """ADD ARG_MAX ARG_MIN BATCH_TO_SPACE_ND MAXIMUM MAX_POOL_2D MINIMUM MUL REDUCE_MAX REDUCE_MIN
    RESIZE_NEAREST_NEIGHBOR SELECT SELECT_V2 SPACE_TO_BATCH_ND SUB"""
)
"""Their kernels give the same numbers for both types. Others round a half in another direction."""
_NOT_REAL = RECURRENT | names("BITCAST BITWISE_XOR CAST FLOOR_DIV FLOOR_MOD NEG RIGHT_SHIFT SVDF")
"""Their results follow from the stored integers, and so would change with the zero point."""

_LOWEST, _HIGHEST = -128, 127
_TRIED_WEIGHTS = 1 << 12
"""The search for a channel's scale rounds about this many weights in all."""
_FEWEST_SCALES, _WIDEST_SCALE = 16, 1.25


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
        operands = _symmetric_operands(op, node) if _has_shifted_weights(node) else {}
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
        return not _has_shifted_weights(node) or bool(_fits(_channels(node)).all())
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


def _has_shifted_weights(node: Node) -> bool:
    """Whether a layer's weights would have a zero point as int8, which its kernels ignore."""
    params = quant_params(node.input(1)) if node.op in LAYERS - {"BATCH_MATMUL"} else None
    return params is not None and signed(params).zero != 0


def _channel_axis(layer: Node) -> int:
    return 3 if layer.op == "DEPTHWISE_CONV_2D" else 0


def _channels(layer: Node) -> Array:
    """The weights less their zero point, with a row for each channel of the result."""
    weights, axis = layer.inputs[1], _channel_axis(layer)
    stored, params = weights.array, quant_params(weights)
    is_plain = stored is not None and stored.size and stored.ndim > axis
    require(is_plain, "the weights have a zero point, and are no dense constant", weights)
    assert stored is not None and params is not None
    return np.moveaxis(stored, axis, 0).reshape(stored.shape[axis], -1) - np.int16(params.zero)


def _fits(rows: Array) -> Array:
    return np.asarray((rows.min(1) >= _LOWEST) & (rows.max(1) <= _HIGHEST))


def _rounded(steps: Array) -> Array:
    return np.asarray(np.clip(np.rint(steps), _LOWEST, _HIGHEST))


def _best_factor(row: Array) -> float:
    """By how much a channel's scale has to grow. A little clipping may beat a coarser scale."""
    spanning = max(row.min() / _LOWEST, row.max() / _HIGHEST)
    count = max(_TRIED_WEIGHTS // row.size, _FEWEST_SCALES)
    factors = np.append(np.linspace(spanning, _WIDEST_SCALE * spanning, count), [1, 2])
    factors = np.append(factors, np.linspace(1, spanning, _FEWEST_SCALES))[:, None]
    errors = _rounded(row / factors) * factors - row
    # A layer's inputs have a mean about as large as their spread, and it meets the errors' sum.
    return float(factors[np.argmin(np.square(errors).sum(1) + np.square(errors.sum(1))), 0])


def _symmetric_operands(op: Patch, layer: Node) -> dict[Value, Value]:
    """Weights without a zero point, and their bias. A channel that fits int8 keeps its values."""
    weights, bias = layer.inputs[1], layer.input(3 if layer.op == "TRANSPOSE_CONV" else 2)
    rows, axis = _channels(layer), _channel_axis(layer)
    source, params = quant_params(data(layer)), quant_params(weights)
    assert source is not None and params is not None
    factors, integers = np.ones(len(rows)), rows.astype(np.int8)
    for channel in np.flatnonzero(~_fits(rows)):
        factors[channel] = _best_factor(rows[channel])
        integers[channel] = _rounded(rows[channel] / factors[channel])
    is_kept = bool((factors == 1).all())
    scales = params.scale * (factors[:1] if is_kept else factors)
    shape = len(rows), *np.delete(weights.dims, axis)
    kernel = np.moveaxis(integers.reshape(shape), 0, axis)
    made = {weights: op.constant(kernel, None, Quantization.of(scales, 0, 0 if is_kept else axis))}
    if bias and not is_kept:
        offsets = bias.array
        is_plain = offsets is not None and offsets.size == len(rows)
        require(is_plain, "the bias is no constant with a number for each channel", bias)
        steps = np.rint(np.ravel(np.asarray(offsets)) / factors)
        made[bias] = op.constant(steps, bias.dtype, Quantization.of(source.scale * scales))
    return made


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
