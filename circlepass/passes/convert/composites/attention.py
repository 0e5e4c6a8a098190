"""Attention as `odml.scaled_dot_product_attention`, which XNNPACK runs with a kernel of its own.

Its operands are [batch, positions, heads, depth], and its mask is added and of rank 4.
"""

from __future__ import annotations

import math
from functools import partial

from circlepass.analysis.attention import Attention, read_attention
from circlepass.analysis.axes import permutation
from circlepass.ir import DType, Node, Shape, Value
from circlepass.ops import Builder, padded
from circlepass.passes.common.views import reshaped
from circlepass.passes.convert.composites.calls import composite, is_decomposition
from circlepass.rewrite import Patch, Rule

_SWAP = (0, 2, 1, 3)
"""This permutation goes between heads first and positions first."""


def _decomposition(scale: float, op: Builder, *operands: Value) -> Value:
    query, key, value = (op.TRANSPOSE(each, _SWAP) for each in operands[:3])
    scores = op.BATCH_MATMUL(query, key, adj_y=True)
    scores = scores if scale == 1 else op.MUL(scores, scale)
    for mask in operands[3:]:
        scores = op.ADD(scores, mask)
    return op.TRANSPOSE(op.BATCH_MATMUL(op.SOFTMAX(scores, beta=1.0), value), _SWAP)


def _scores_shape(attention: Attention) -> Shape | None:
    """[batch, heads, queries, keys], if the attention is one that the name can stand for."""
    softmax, mask = attention.softmax, attention.mask
    masked = [step.node.output for step in softmax.steps if step.operand is mask]
    shape = (masked[0] if masked else softmax.node.output).static_shape
    operands = attention.query, attention.key, attention.value
    if shape is None or not 2 <= len(shape) <= 4 or 0 in shape:
        return None
    if any(each.static_shape is None or each.dtype is not DType.FLOAT32 for each in operands):
        return None
    # Equal sizes leave no room for broadcasting, or for values of another depth.
    *batch, queries, keys = shape
    row = math.prod(batch) * (attention.query.shape or (0,))[-1]
    sizes = [each.size for each in (*operands, attention.output)]
    if sizes != [row * queries, row * keys, row * keys, row * queries]:
        return None
    if attention.query.dims[-2] != queries or softmax.scores.size != math.prod(shape):
        return None
    if mask is not None and (mask.static_shape or ())[-1:] != (keys,):
        return None
    return padded(shape)


def _transposed(op: Builder, value: Value, batch: Shape, order: Shape) -> Value:
    """`value` with `batch` for its leading dimensions, in another order."""
    value = reshaped(op, value, (*batch, *value.dims[-2:]))
    earlier = permutation(value.producer) if value.producer else None
    if value.producer and earlier:
        value, order = value.producer.inputs[0], tuple(earlier[axis] for axis in order)
    return value if order == (0, 1, 2, 3) else op.TRANSPOSE(value, order)


class OdmlAttention(Rule):
    roots = ("BATCH_MATMUL",)

    def rewrite(self, op: Patch, node: Node) -> None:
        attention = read_attention(node)
        shape = _scores_shape(attention) if attention else None
        if attention is None or shape is None or op.context.remembered(is_decomposition):
            return
        # XNNPACK gets a batch wrong if it has a single head, so the batch passes for the heads.
        batch = (1, shape[0]) if shape[1] == 1 else shape[:2]
        key_order = (0, 3, 1, 2) if attention.key_is_transposed else _SWAP
        sources = attention.query, attention.key, attention.value
        orders = zip(sources, (_SWAP, key_order, _SWAP), strict=True)
        operands = [_transposed(op, value, batch, order) for value, order in orders]
        op.keep(*sources)
        if (mask := attention.mask) is not None:
            sizes = padded(mask.dims)
            operands.append(
                reshaped(op, mask, (1, sizes[0], *sizes[2:]) if shape[1] == 1 else sizes)
            )
        name, scale = "odml.scaled_dot_product_attention", float(attention.scale)
        result = composite(op, name, partial(_decomposition, scale), operands, scale=scale)

        old = node.output
        if (view := old.sole_user) and view.op == "RESHAPE" and view.input(1).is_const:
            old = view.output
        user = old.sole_user
        if user and permutation(user) == _SWAP and user.output.shape == result.shape:
            op.replace(user.output, result)
        else:
            op.replace(node.output, reshaped(op, op.TRANSPOSE(result, _SWAP), node.output.shape))
