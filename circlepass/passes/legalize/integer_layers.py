"""Lowers integer layers to other layers, with the same weights and scales for each channel."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from circlepass.analysis.layers import TransposedWindow
from circlepass.ir import Array, DType, Padding, Quantization
from circlepass.passes.common.low_rank import viewed
from circlepass.passes.common.views import matrices_transposed
from circlepass.passes.legalize.transpose_conv import block_margins, phases_of, without_margins
from circlepass.patterns import Expr, Node, Patch, Value, ops, require
from circlepass.rewrite import Lowering, Numbers, Pass


def _scheme(weights: Value, axis: int) -> Quantization:
    """Return the parameters of symmetric int8 weights, with their channel `axis` moved first."""
    scheme, integers = weights.quantization, weights.array
    if scheme is None or integers is None or scheme.details or weights.dtype is not DType.INT8:
        scheme = None
    found = require(scheme, "the weights are no plain int8 constant", weights)
    require(found.per_tensor or found.axis == axis, "the scales follow another axis", weights)
    is_symmetric = not found.zero_point.any() and np.min(np.asarray(integers), initial=0) > -128
    require(is_symmetric, "the weights are not symmetric", weights)
    return replace(found, axis=0, carried={})


def _bias(x: Value, scheme: Quantization, integers: Array) -> Value:
    step = require(x.quantization, "the input has no scale", x).scale * scheme.scale
    wide = np.int64 if x.dtype is DType.INT16 else np.int32
    return Value.constant(integers.astype(wide), quantization=Quantization.of(step))


class ProductAsLayer(Lowering):
    """An NPU streams the weights of a layer, and may multiply two tensors element by element."""

    numbers = Numbers.REQUANTIZED

    def pattern(self) -> Expr:
        return ops.BATCH_MATMUL.named("node")

    def replacement(self, op: Patch, node: Node) -> Value | None:
        x, weights = node.inputs
        rank, shape = x.rank or 0, weights.dims
        if not x.is_quantized or weights.buffer is None or min(rank, len(shape)) < 2:
            return None
        if set(shape[:-2]) - {1} or node.output.dtype is not x.dtype:
            return None
        is_flipped = not node.option("adj_y")
        scheme = _scheme(weights, len(shape) - (1 if is_flipped else 2))
        integers = np.asarray(weights.array).reshape(shape[-2:])
        integers = integers.T if is_flipped else integers
        if node.option("adj_x"):
            x = matrices_transposed(op, x)
        result = op.FULLY_CONNECTED(
            x,
            op.constant(integers, quantization=scheme),
            _bias(x, scheme, np.zeros(len(integers))),
            like=Value(x.dtype, None, None, node.output.quantization),
            keep_num_dims=True,
        )
        return viewed(op, result, require(node.output.shape, "its shape is not known"))


class TransposedAsPlain(Lowering):
    """As for floats, a CONV_2D computes each block of stride x stride results as its channels."""

    numbers = Numbers.REQUANTIZED

    def pattern(self) -> Expr:
        return ops.TRANSPOSE_CONV.named("node")

    def replacement(self, op: Patch, node: Node) -> Value | None:
        weights, x, bias = map(node.input, (1, 2, 3))
        if not x.is_quantized or weights.rank != 4:
            return None
        scheme, integers = _scheme(weights, 0), np.asarray(weights.array)
        offsets = bias.array if bias else np.zeros(len(integers))
        if offsets is None or offsets.size != len(integers):
            return None
        unfit = "its sizes are not fixed, or do not fit its padding"
        axes = require(TransposedWindow.both_of(node), unfit)
        extra = [(0, -axis.taps % axis.stride) for axis in axes]
        axes = [replace(a, taps=a.taps + n) for a, (_, n) in zip(axes, extra, strict=True)]
        margins = [*map(block_margins, axes)]
        require(np.min(margins) >= 0, unfit)

        rows, columns = (axis.stride for axis in axes)
        if not scheme.per_tensor:
            scheme = Quantization.of(np.tile(scheme.scale, rows * columns))
        phases = phases_of(np.pad(integers, [(0, 0), *extra, (0, 0)]), axes)
        blocks = op.CONV_2D(
            op.PAD(x, [(0, 0), *margins, (0, 0)]) if np.any(margins) else x,
            op.constant(phases, quantization=scheme),
            _bias(x, scheme, np.tile(offsets.ravel(), rows * columns)),
            like=Value(node.output.dtype, None, None, node.output.quantization),
            padding=Padding.VALID,
            stride_h=1,
            stride_w=1,
            fused_activation_function=op.take_activation(node),
        )
        op.stop_at(node.inputs[0])
        batch, height, width, depth = blocks.dims
        if rows > 1 and width > 1:
            lines = viewed(op, blocks, (batch * height, width, rows, depth // rows))
            blocks = op.TRANSPOSE(lines, [0, 2, 1, 3])
        whole = viewed(op, blocks, (batch, height * rows, width * columns, len(integers)))
        return without_margins(op, whole, axes)


PASSES = [
    Pass(
        "replace_const_batch_matmul_with_fc",
        "Turn an integer BATCH_MATMUL by a constant matrix into FULLY_CONNECTED.",
        ProductAsLayer,
    ),
    Pass(
        "decompose_integer_transpose_conv",
        "Lower an integer TRANSPOSE_CONV to CONV_2D and TRANSPOSE.",
        TransposedAsPlain,
    ),
]
