"""A FULLY_CONNECTED whose weights are computed is a plain matrix product."""

import numpy as np

from circlepass.analysis.layers import has_computed_weights
from circlepass.ir import DYNAMIC, DType
from circlepass.ops import CLAMPS
from circlepass.patterns import Expr, Node, Patch, Value, ops, require
from circlepass.rewrite import Lowering, Numbers


def _untransposed(op: Patch, value: Value) -> tuple[Value, bool]:
    """The operand, from before a TRANSPOSE of its last two axes if that is how it was made."""
    node, rank = value.made_by("TRANSPOSE"), value.rank or 0
    if node is None or node.inputs[1].ints != (*range(rank - 2), rank - 1, rank - 2):
        return value, False
    if node.inputs[0].quantization != value.quantization:
        return value, False
    op.keep(value)
    return node.inputs[0], True


class Product(Lowering):
    """Turn a FULLY_CONNECTED whose weights are computed into a BATCH_MATMUL."""

    name = "replace_non_const_fc_with_batch_matmul"
    numbers = Numbers.QUANTIZED
    trusts_sizes = True  # The one BATCH_MATMUL that is chosen for speed fixes no size.

    def pattern(self) -> Expr:
        return ops.FULLY_CONNECTED.named("node")

    def replacement(self, op: Patch, node: Node) -> Value | None:
        x, weights, bias, result = node.inputs[0], node.inputs[1], node.input(2), node.output
        if not (has_computed_weights(node) and x.shape and weights.shape and result.shape):
            return None
        has_bias = bool(bias) and not (bias.is_const and not np.any(np.asarray(bias.const)))
        is_float = {x.dtype, weights.dtype, result.dtype} == {DType.FLOAT32}
        require(is_float, "BATCH_MATMUL rounds quantized values another way", result)
        depth = weights.shape[1]
        if x.shape[-1] != depth or depth == DYNAMIC or not 2 <= len(x.shape) <= 4:
            require(depth != DYNAMIC, "the depth of the weights is not known", weights)
            x = op.RESHAPE(x, [-1, depth])
        (left, adj_x), (right, is_plain) = _untransposed(op, x), _untransposed(op, weights)
        product = op.BATCH_MATMUL(left, right, adj_x=adj_x, adj_y=not is_plain)
        if product.rank != result.rank:
            require(result.shape.count(DYNAMIC) <= 1, "the result's shape is not known", result)
            product = op.RESHAPE(product, result.shape, like=result)
        activation = op.take_activation(node) if node.activation in CLAMPS else 0
        if not has_bias:
            return op.activated(product, node)
        if bias.rank != 1:
            bias = op.RESHAPE(bias, [-1])
        return op.ADD(product, bias, fused_activation_function=activation)
