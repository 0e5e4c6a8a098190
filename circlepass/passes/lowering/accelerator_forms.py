"""The same arithmetic in the forms that some accelerators prefer. None helps a CPU runtime."""

import math

import numpy as np

from circlepass.ir import ACTIVATION, DYNAMIC, Activation, Array, DType, Node, Padding, Value
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import SHUFFLED_FLOAT
from circlepass.rewrite import Pass, Patch, Rule, Stage, require

_BLOCK = 16


def _is_float_constant(value: Value) -> bool:
    return value.is_const and value.dtype is DType.FLOAT32


def _stored(op: Patch, numbers: Array, original: Value) -> Value:
    """Rearranged or negated, the numbers of `original` fit its storage, even if infinite."""
    is_half = original.producer is not None
    return op.DEQUANTIZE(numbers.astype(np.float16)) if is_half else op.constant(numbers)


class _Form(Rule):
    stage = Stage.LOWER
    grows = True


class ExpandedConstant(_Form):
    roots = ("ADD", "DIV", "MUL")

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        constants = [each for each in node.inputs if _is_float_constant(each)]
        shape = node.output.shape
        if len(constants) != 1 or shape is None or len(shape) < 2:
            return None
        [small] = constants
        if small.shape is None or len(small.shape) != len(shape):
            return None
        full = [a if b == DYNAMIC else b for a, b in zip(small.shape, shape, strict=True)]
        if tuple(full) == small.shape:
            return None
        require(4 * math.prod(full) <= MAX_FOLDED_BYTES, "the constant would be too large", small)
        large = _stored(op, np.broadcast_to(np.asarray(small.const), full), small)
        return op.clone(node, [large if each is small else each for each in node.inputs])


class SubAsAdd(_Form):
    roots = ("SUB",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        x, subtrahend = node.inputs
        if not _is_float_constant(subtrahend):
            return None
        negated = _stored(op, -np.asarray(subtrahend.const), subtrahend)
        return op.ADD(x, negated, fused_activation_function=op.take_activation(node))


def _by_channel(node: Node | None, channels: int) -> tuple[Value, Value] | None:
    """The operands of `node`: the variable, then a constant with a number for each channel."""
    for x, constant in (node.inputs, node.inputs[::-1]) if node else ():
        if _is_float_constant(constant) and not x.is_const:
            shape = constant.shape or ()
            return (x, constant) if shape[-1:] == (channels,) == (constant.size,) else None
    return None


class ScaleAndShiftAsDepthwise(_Form):
    roots = ("ADD",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        shape = node.output.shape or ()
        shift = _by_channel(node, shape[3]) if len(shape) == 4 else None
        scale = shift and _by_channel(shift[0].made_by("MUL"), shape[3])
        if not shift or not scale:
            return None
        (x, gamma), beta = scale, shift[1]
        require(x.shape == shape, "the constants broadcast this value", x)
        return op.DEPTHWISE_CONV_2D(
            x,
            _stored(op, np.asarray(gamma.const).reshape(1, 1, 1, -1), gamma),
            _stored(op, np.asarray(beta.const).reshape(-1), beta),
            padding=Padding.SAME,
            stride_h=1,
            stride_w=1,
            depth_multiplier=1,
            fused_activation_function=op.take_activation(node),
        )


class SeparateActivation(_Form):
    roots = ("TRANSPOSE_CONV",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        is_relu = node.activation in (Activation.RELU, Activation.RELU6)
        if not is_relu or node.output.dtype is not DType.FLOAT32:
            return None
        plain = op.clone(node, None, node.output, **{ACTIVATION: Activation.NONE})
        return op.call(Activation(op.take_activation(node)).name, plain)


class ShuffledWeights(_Form):
    roots = ("FULLY_CONNECTED",)
    lossy = "the values stay, but only a runtime that knows weights format 127 can run the model"

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        x, weights, *bias = node.inputs
        rows, *columns = weights.shape or (1,)
        if node.option("weights_format") or x.dtype is not DType.FLOAT32:
            return None
        is_plain = _is_float_constant(weights) and weights.producer is None and len(columns) == 1
        require(is_plain, "the weights are not a dense float32 matrix", weights)
        require(rows % _BLOCK == 0, f"{rows} output channels are no multiple of 16", weights)
        key = ShuffledWeights, weights  # Layers that share their weights go on sharing them.
        if key not in op.context.memory:
            blocks = np.asarray(weights.const).reshape(rows // _BLOCK, _BLOCK, *columns)
            op.context.memory[key] = op.constant(blocks.transpose(0, 2, 1).reshape(rows, *columns))
        return op.clone(node, [x, op.context.memory[key], *bias], weights_format=SHUFFLED_FLOAT)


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
