"""Layers that treat each position alike, and mix only the last axis."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from circlepass.analysis.axes import inverse
from circlepass.analysis.dynamic_range import quantized_weights
from circlepass.analysis.layers import Layer
from circlepass.ir import ABSENT, Array, DType, Node, Padding, Value
from circlepass.ops import names
from circlepass.rewrite import Patch, require
from circlepass.rewrite.weights import stored_like

PROJECTIONS = names("BATCH_MATMUL CONV_2D FULLY_CONNECTED")
PACKED = "the weights are quantized or sparse"


@dataclass(frozen=True)
class Projection(Layer):
    """A 1x1 convolution, a FULLY_CONNECTED, or a BATCH_MATMUL by one constant matrix."""

    inputs: int

    @staticmethod
    def read(node: Node | None) -> Projection | None:
        if node is None or node.op not in PROJECTIONS or not node.output.shape:
            return None
        source, weights = node.inputs[:2]
        if not source.shape or source.dtype is not DType.FLOAT32:
            return None
        if node.op == "BATCH_MATMUL":
            is_plain = weights.is_const and not node.option("adj_x")
        else:
            strides = node.option("stride_h"), node.option("stride_w")
            is_plain = Layer.of(node, node.op) is not None and max(strides) <= 1
        inputs, outputs = source.shape[-1], node.output.shape[-1]
        if not is_plain or min(inputs, outputs) < 1 or weights.size != inputs * outputs:
            return None
        is_dense = node.op == "BATCH_MATMUL" or weights.dims[-1] == inputs
        return Projection(node, outputs, inputs) if is_dense else None

    @property
    def matrix(self) -> Array:
        """A row for each output."""
        numbers = require(self.weights.const, PACKED, self.weights)
        if self.node.op == "BATCH_MATMUL" and not self.node.option("adj_y"):
            numbers = numbers.swapaxes(-1, -2)
        return numbers.reshape(self.channels, self.inputs)

    def applied(
        self,
        op: Patch,
        x: Value,
        axis: int = -1,
        *,
        columns: Array | None = None,
        bias: Value | Array | None = None,
        activation: int = 0,
    ) -> Value:
        """The layer along `axis` of `x`, which holds all inputs or those in `columns`.

        `bias` stands in for its own, and may be ABSENT.
        """
        reason = "a dynamic-range layer would round another input"
        require(not quantized_weights(self.node), reason, self.weights)
        op.stop_at(*self.node.inputs[1:])
        rank = x.rank or 0
        if axis != -1:
            order = (*(n for n in range(rank) if n != axis + rank), axis + rank)
            moved = op.TRANSPOSE(x, order)
            result = self.applied(op, moved, columns=columns, bias=bias, activation=activation)
            return op.TRANSPOSE(result, inverse(order))
        kind = "CONV_2D" if self.node.op == "CONV_2D" and rank == 4 else "FULLY_CONNECTED"
        weights = self.weights
        if kind != self.node.op or columns is not None:
            numbers = self.matrix if columns is None else self.matrix[:, columns]
            numbers = numbers[:, None, None] if kind == "CONV_2D" else numbers
            weights = stored_like(op, numbers, weights)
        bias = self.bias if bias is None else bias
        if kind == "FULLY_CONNECTED":
            return op.FULLY_CONNECTED(
                x, weights, bias, keep_num_dims=rank != 2, fused_activation_function=activation
            )
        bias = np.zeros(self.channels) if bias is ABSENT else bias
        options = {"stride_h": 1, "stride_w": 1, "padding": Padding.VALID}
        return op.CONV_2D(x, weights, bias, fused_activation_function=activation, **options)
