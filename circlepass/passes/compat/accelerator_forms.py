"""The same arithmetic in the forms that some accelerators prefer. None helps a CPU runtime."""

import math

import numpy as np

from circlepass.ir import ACTIVATION, DYNAMIC, Activation, Array, DType, Padding
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import SHUFFLED_FLOAT
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, constant, ops, require
from circlepass.rewrite import Pass, Stage

_BLOCK = 16


def _floats(variable: Expr) -> Expr:
    return constant(variable).where(dtype="float32")


def _computed(variable: Expr) -> Expr:
    return variable.where(is_const=False)


def _stored(op: Patch, numbers: Array, original: Value) -> Value:
    """Rearranged or negated, the numbers of `original` fit its storage, even if infinite."""
    is_half = original.producer is not None
    return op.DEQUANTIZE(numbers.astype(np.float16)) if is_half else op.constant(numbers)


class _Form(Pattern):
    stage = Stage.LOWER


class ExpandedConstant(_Form):
    def pattern(self, x: Expr, small: Expr) -> Expr:
        operands = _computed(x), _floats(small)
        return ops("ADD", "DIV", "MUL")(*operands) | ops.DIV(*operands[::-1])

    def replacement(self, op: Patch, small: Value) -> Value | None:
        node, shape = op.root, op.root.output.dims
        if len(shape) < 2 or small.shape is None or len(small.shape) != len(shape):
            return None
        full = [a if b == DYNAMIC else b for a, b in zip(small.shape, shape, strict=True)]
        if tuple(full) == small.shape:
            return None
        require(4 * math.prod(full) <= MAX_FOLDED_BYTES, "the constant would be too large", small)
        large = _stored(op, np.broadcast_to(np.asarray(small.const), full), small)
        return op.clone(node, [large if each is small else each for each in node.inputs])


class SubAsAdd(_Form):
    def pattern(self, x: Expr, c: Expr) -> Expr:
        return ops.SUB(x, _floats(c))

    def replacement(self, op: Patch, x: Value, c: Value) -> Value:
        negated = _stored(op, -np.asarray(c.const), c)
        return op.ADD(x, negated, fused_activation_function=op.take_activation(op.root))


class ScaleAndShiftAsDepthwise(_Form):
    def pattern(self, x: Expr, gamma: Expr, beta: Expr) -> Expr:
        return ops.ADD(ops.MUL(_computed(x), _floats(gamma)), _floats(beta)).where(rank=4)

    def replacement(self, op: Patch, x: Value, gamma: Value, beta: Value) -> Value:
        shape = op.root.output.dims
        for each in (gamma, beta):
            is_by_channel = each.dims[-1:] == shape[3:] == (each.size,)
            require(is_by_channel, "this constant is not one number for each channel", each)
        require(x.shape == shape, "the constants broadcast this value", x)
        return op.DEPTHWISE_CONV_2D(
            x,
            _stored(op, np.asarray(gamma.const).reshape(1, 1, 1, -1), gamma),
            _stored(op, np.asarray(beta.const).reshape(-1), beta),
            padding=Padding.SAME,
            stride_h=1,
            stride_w=1,
            depth_multiplier=1,
            fused_activation_function=op.take_activation(op.root),
        )


class SeparateActivation(_Form):
    def pattern(self) -> Expr:
        return ops.TRANSPOSE_CONV.named("node").where(dtype="float32")

    def replacement(self, op: Patch, node: Node) -> Value | None:
        if node.activation not in (Activation.RELU, Activation.RELU6):
            return None
        plain = op.clone(node, None, node.output, **{ACTIVATION: Activation.NONE})
        return op.call(Activation(op.take_activation(node)).name, plain)


class ShuffledWeights(_Form):
    lossy = "the values stay, but only a runtime that knows weights format 127 can run the model"

    def pattern(self, x: Expr, weights: Expr) -> Expr:
        return ops.FULLY_CONNECTED(x.where(dtype="float32"), weights, ...).named("node")

    def replacement(self, op: Patch, node: Node, x: Value, weights: Value) -> Value | None:
        if node.option("weights_format"):
            return None
        rows, *columns = weights.shape or (1,)
        is_dense = weights.is_const and weights.producer is None
        is_plain = is_dense and weights.dtype is DType.FLOAT32 and len(columns) == 1
        require(is_plain, "the weights are not a dense float32 matrix", weights)
        require(rows % _BLOCK == 0, f"{rows} output channels are no multiple of 16", weights)
        key = ShuffledWeights, weights  # Layers that share their weights go on sharing them.
        if key not in op.context.memory:
            blocks = np.asarray(weights.const).reshape(rows // _BLOCK, _BLOCK, *columns)
            op.context.memory[key] = op.constant(blocks.transpose(0, 2, 1).reshape(rows, *columns))
        inputs = [x, op.context.memory[key], *node.inputs[2:]]
        return op.clone(node, inputs, weights_format=SHUFFLED_FLOAT)


PASSES = [
    Pass(name, summary, rule)
    for name, summary, rule in (
        (
            "expand_broadcast_const",
            "Tile a float constant of ADD, MUL or DIV that has the result's rank to its shape.",
            ExpandedConstant,
        ),
        ("replace_sub_with_add", "Turn x - c, for a float constant c, into x + (-c).", SubAsAdd),
        (
            "replace_cw_mul_add_with_depthwise_conv",
            "Turn a scale and a shift by channel, at rank 4, into a 1x1 DEPTHWISE_CONV_2D.",
            ScaleAndShiftAsDepthwise,
        ),
        (
            "split_tconv_activation",
            "Give the fused RELU or RELU6 of a float TRANSPOSE_CONV an operator of its own.",
            SeparateActivation,
        ),
        (
            "shuffle_weight_to_16x1float32",
            "Store float FULLY_CONNECTED weights in Circle's blocks of 16 rows.",
            ShuffledWeights,
        ),
    )
]
