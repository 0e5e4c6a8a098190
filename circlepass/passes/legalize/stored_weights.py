"""Lowers weights that are stored in a way that the target lacks. The smallest result wins."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from circlepass.analysis.dynamic_range import WEIGHTED, quantized_weights, weight_numbers
from circlepass.ir import ABSENT, ACTIVATION, DType, Node, Quantization, Value
from circlepass.ir.constants import dense_elements, dequantized, stored_elements
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import LAYERS, RECURRENT
from circlepass.rewrite import MatchFailure, Numbers, Pass, Patch, Rule, Stage, require

_LOOKUP = "EMBEDDING_LOOKUP"
_UNREADABLE = "the weights are stored or quantized in a way that is not known"


class _OnWeights(Rule):
    stage = Stage.LEGALIZE
    numbers = Numbers.QUANTIZED


def _again(op: Patch, changed: Mapping[Value, Value], **options: Any) -> Value:
    """Clone the root with other inputs, if that removes what the target does not support."""
    node, target = op.root, op.context.target
    if node.op in RECURRENT:
        op.take_state(node)
    inputs = [changed.get(value, value) for value in node.inputs]
    result = op.clone(node, inputs, like=node.output, **options)
    reason = target.unsupported(node)
    helps = not reason or reason != target.unsupported(op.nodes[-1])
    require(helps, "other weights would not help")
    return result


def _quantized(node: Node) -> list[Value]:
    if node.op != _LOOKUP:
        return quantized_weights(node) if len(node.outputs) == 1 else []
    table = node.input(1)
    is_hybrid = node.output.dtype is DType.FLOAT32 and table.quantization and not table.is_const
    return [table] if is_hybrid and table.buffer is not None else []


def _require_room(value: Value, bytes_each: int) -> None:
    size = bytes_each * (value.size or 0)
    require(size <= MAX_FOLDED_BYTES, f"the weights would take {size:,} bytes", value)


class ScalesAfterLayer(_OnWeights):
    """The quantized weights stay as they are, under one scale."""

    roots = ("BATCH_MATMUL", _LOOKUP, "FULLY_CONNECTED")

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        weights, bias = node.input(1), node.input(2)
        scheme, rank = weights.quantization, weights.rank or 0
        if _quantized(node) != [weights] or scheme is None or scheme.scale.size < 2:
            return None
        axis = rank - (2 if node.option("adj_y") else 1) if node.op == "BATCH_MATMUL" else 0
        fits = scheme.axis == axis and weights.dims[axis:][:1] == (scheme.scale.size,)
        is_plain = not (scheme.details or scheme.zero_point.any() or weights.sparsity)
        require(fits and is_plain, "the weights do not have just a scale for each result", weights)
        largest = np.abs(scheme.scale).max()
        require(0 < largest < np.inf, "the weights' scales are zero or not finite", weights)
        one_scale = Quantization.of(largest)
        integers = Value(weights.dtype, weights.shape, None, one_scale, weights.buffer)
        factors = scheme.scale / largest
        plain = {ACTIVATION: 0} if node.activation else {}
        result = _again(op, {weights: integers, bias: ABSENT}, **plain)
        if node.op == _LOOKUP:
            rows = op.GATHER(factors.reshape(-1, *[1] * (rank - 1)), node.inputs[0])
            return op.MUL(result, rows, like=node.output)
        result = op.MUL(result, factors)
        if bias:
            result = op.ADD(result, bias if bias.rank == 1 else op.RESHAPE(bias, [-1]))
        return op.activated(result)


class WiderCodes(_OnWeights):
    roots = (*sorted(LAYERS), "DEQUANTIZE", _LOOKUP)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        narrow = node.input(0 if node.op == "DEQUANTIZE" else 1)
        scheme = narrow.quantization
        if narrow.dtype is not DType.INT4 or narrow.buffer is None or len(node.outputs) > 1:
            return None
        if scheme is None or scheme.details or narrow.sparsity:
            return None
        _require_room(narrow, 1)
        integers = stored_elements(narrow)
        if integers is None:
            raise MatchFailure(_UNREADABLE, narrow)
        return _again(op, {narrow: op.constant(integers, DType.INT8, scheme)})


class FloatWeights(_OnWeights):
    roots = (*sorted(WEIGHTED), _LOOKUP)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        floats = {}
        for integers in _quantized(node):
            _require_room(integers, 4)
            numbers = weight_numbers(integers)
            if numbers is None:
                raise MatchFailure(_UNREADABLE, integers)
            floats[integers] = op.constant(numbers)
        if not floats:
            return None
        options = dict.fromkeys(node.options.keys() & {"asymmetric_quantize_inputs"}, False)
        return _again(op, floats, **options)


class FloatConstant(_OnWeights):
    roots = ("DEQUANTIZE",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        stored = node.input(0)
        if stored.buffer is None or node.output.dtype is not DType.FLOAT32:
            return None
        _require_room(stored, 4)
        integers = None if stored.sparsity else stored_elements(stored)
        numbers = dequantized(integers, stored.quantization)
        if numbers is None:
            raise MatchFailure(_UNREADABLE, stored)
        return op.constant(numbers)


def _dense(sparse: Value, quantization: Quantization | None) -> Value:
    _require_room(sparse, (sparse.dtype.bits or 8) // 8)
    elements = dense_elements(sparse)
    if elements is None:
        raise MatchFailure("the sparse weights cannot be read", sparse)
    return Value.constant(elements, quantization=quantization)


class DenseWeights(_OnWeights):
    roots = ("DENSIFY",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        sparse = node.input(0)
        return _dense(sparse, node.output.quantization) if _is_sparse(sparse) else None


class DenseLayer(_OnWeights):
    """FULLY_CONNECTED is the one operator whose kernel reads sparse weights itself."""

    roots = ("FULLY_CONNECTED",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        weights = node.input(1)
        if not _is_sparse(weights):
            return None
        dense = _dense(weights, weights.quantization)
        return op.clone(node, [node.inputs[0], dense, *node.inputs[2:]], like=node.output)


def _is_sparse(value: Value) -> bool:
    """What the user has asked to make sparse in this run is pinned, and stays so."""
    return bool(value.sparsity) and not value.pinned


PASSES = [
    Pass(
        "densify_weights",
        "Store sparse weights densely, for a target that cannot read them. The file grows.",
        *(DenseWeights, DenseLayer),
    ),
    Pass(
        "move_weight_scales",
        "Give dynamic-range weights one scale, and move those of their channels into a MUL.",
        ScalesAfterLayer,
    ),
    Pass(
        "widen_weights",
        "Store 4-bit weights as the same integers in 8 bits. The file grows.",
        WiderCodes,
    ),
    Pass(
        "dequantize_weights",
        "Store dynamic-range and float16 weights as float32. The file grows.",
        *(FloatWeights, FloatConstant),
    ),
]
