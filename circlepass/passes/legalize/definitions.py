"""Operators that have a short exact definition in plainer ones."""

import math

import numpy as np

from circlepass.ir import DType, Padding
from circlepass.ir.constants import is_unpacked
from circlepass.passes.common.low_rank import aligned, viewed
from circlepass.patterns import Expr, Node, Patch, Value, ops, require
from circlepass.rewrite import Lowering, Numbers
from circlepass.rewrite.workaround import Workaround

_MAX_EXPONENT = 16
_SHORTEST_LENGTH = 1e-6
"""LiteRT's L2_NORMALIZATION divides by no less than this."""


class HardSwish(Lowering):
    """Lower a float HARD_SWISH to x * (RELU6(x + 3) * 1/6)."""

    name = "decompose_hardswish"

    def pattern(self, x: Expr) -> Expr:
        return ops.HARD_SWISH(x)

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.MUL(x, op.MUL(op.RELU6(op.ADD(x, 3)), 1 / 6))


class Softmax(Lowering):
    """Lower a float SOFTMAX to REDUCE_MAX, EXP, SUM and DIV."""

    name = "decompose_softmax"

    def pattern(self, x: Expr) -> Expr:
        return ops.SOFTMAX(x).named("softmax")

    def replacement(self, op: Patch, x: Value, softmax: Node) -> Value:
        shifted = op.SUB(x, op.REDUCE_MAX(x, [-1], keep_dims=True))
        beta = softmax.option("beta")
        powers = op.EXP(shifted if beta == 1 else op.MUL(shifted, beta))
        return op.DIV(powers, op.SUM(powers, [-1], keep_dims=True))


class SoftmaxBeta(Lowering):
    """Move the beta of a float SOFTMAX into a MUL."""

    name = "decompose_softmax_beta"

    def pattern(self, x: Expr) -> Expr:
        return ops.SOFTMAX(x).named("softmax")

    def replacement(self, op: Patch, x: Value, softmax: Node) -> Value | None:
        beta = softmax.option("beta")
        if beta == 1:
            return None
        # The kernel takes the maximum off first. Without that, a mask's fill would overflow, and
        # scores with a large offset would lose digits.
        if not (abs(beta) < 1 and math.frexp(beta)[0] in (0, 0.5)):
            x = op.SUB(x, op.REDUCE_MAX(x, [-1], keep_dims=True))
        return op.SOFTMAX(op.MUL(x, beta), beta=1.0)


class LogSoftmax(Lowering):
    """Lower a float LOG_SOFTMAX to REDUCE_MAX, EXP, SUM and LOG."""

    name = "decompose_log_softmax"

    def pattern(self, x: Expr) -> Expr:
        return ops.LOG_SOFTMAX(x)

    def replacement(self, op: Patch, x: Value) -> Value:
        shifted = op.SUB(x, op.REDUCE_MAX(x, [-1], keep_dims=True))
        return op.SUB(shifted, op.LOG(op.SUM(op.EXP(shifted), [-1], keep_dims=True)))


class L2Normalization(Lowering):
    """Lower a float L2_NORMALIZATION to SUM, SQRT and DIV."""

    name = "decompose_l2_normalization"

    def pattern(self, x: Expr) -> Expr:
        return ops.L2_NORMALIZATION(x)

    def replacement(self, op: Patch, x: Value) -> Value:
        length = op.SQRT(op.SUM(op.SQUARE(x), [-1], keep_dims=True))
        return op.DIV(x, op.MAXIMUM(length, _SHORTEST_LENGTH))


class Slopes(Workaround):
    """Lower a float PRELU or LEAKY_RELU to RELU, MINIMUM and MUL."""

    name = "decompose_prelu"
    roots = ("LEAKY_RELU", "PRELU")
    numbers = Numbers.FLOAT
    materializations = ("RESHAPE",)

    def lower(self, op: Patch, node: Node) -> Value:
        slope = node.input(1) or op.constant(np.float32(node.option("alpha")))
        whole = node.output.dims
        x, slope = aligned(op, [node.inputs[0], slope], whole, full=[0])
        return viewed(op, op.ADD(op.RELU(x), op.MUL(op.MINIMUM(x, 0), slope)), whole)


class ArgMin(Workaround):
    """Lower a float ARG_MIN to NEG and ARG_MAX."""

    name = "decompose_arg_min"
    roots = ("ARG_MIN",)

    def lower(self, op: Patch, node: Node) -> Value | None:
        (x, axis), result = node.inputs, node.output
        if not x.dtype.is_float or op.context.has("ARG_MIN"):
            return None
        return op.ARG_MAX(op.NEG(x), axis, like=result, output_type=result.dtype)


class SelectOfIntegers(Workaround):
    """Lower an int32 SELECT to a sum of two masked terms."""

    name = "decompose_select"
    roots = ("SELECT", "SELECT_V2")

    def lower(self, op: Patch, node: Node) -> Value | None:
        (mask, first, second), result = node.inputs, node.output
        if result.dtype is not DType.INT32 or result.is_quantized:
            return None
        if node.op == "SELECT" and mask.shape not in ((), result.shape):
            return None  # It chooses whole rows.
        ones = op.CAST(mask, like=Value(DType.INT32, mask.shape))
        return op.ADD(op.MUL(ones, first), op.MUL(op.SUB(1, ones), second))


class SeparateBias(Workaround):
    """Move the bias of a FULLY_CONNECTED with computed weights into an ADD."""

    name = "decompose_fully_connected_bias"
    roots = ("FULLY_CONNECTED",)
    numbers = Numbers.FLOAT

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, weights, bias = map(node.input, range(3))
        if bias.rank != 1 or is_unpacked(weights):
            return None
        sums = op.clone(node, [x, weights, None], like=node.output, fused_activation_function=0)
        return op.activated(op.ADD(sums, bias))


class CroppedTransposeConv(Workaround):
    """Lower a TRANSPOSE_CONV with SAME padding to a VALID one and a SLICE."""

    name = "decompose_transpose_conv_padding"
    roots = ("TRANSPOSE_CONV",)
    numbers = Numbers.FLOAT

    def lower(self, op: Patch, node: Node) -> Value | None:
        shapes = [each.static_shape for each in (node.input(2), node.input(1), node.output)]
        given, kernel, wanted = shapes
        if node.option("padding") != Padding.SAME or not (given and kernel and wanted):
            return None
        whole = list(wanted)
        for axis, stride in ((1, node.option("stride_h")), (2, node.option("stride_w"))):
            whole[axis] = (given[axis] - 1) * stride + kernel[axis]
            is_covered = (given[axis] - 1) * stride < wanted[axis] <= given[axis] * stride
            require(is_covered and wanted[axis] <= whole[axis], "the result has another size")
        like = Value(node.output.dtype, tuple(whole))
        full = op.clone(node, [whole, *node.inputs[1:]], like=like, padding=Padding.VALID)
        return op.SLICE(full, [(a - b) // 2 for a, b in zip(whole, wanted, strict=True)], wanted)


class SmallPower(Lowering):
    """Lower a float POW by a whole or half number, up to 16, to MUL, SQRT and DIV."""

    name = "decompose_pow"

    def pattern(self, x: Expr, y: Expr) -> Expr:
        return ops.POW(x, y)

    def replacement(self, op: Patch, x: Value, y: Value) -> Value | None:
        exponent = require(y.scalar, "the exponent is not one constant other than 0", y)
        is_small = abs(exponent) <= _MAX_EXPONENT and not exponent % 0.5
        require(is_small, f"the exponent is no whole or half number up to {_MAX_EXPONENT}", y)
        if exponent == 1:
            return op.MUL(x, 1)
        result = op.SQRT(x) if exponent % 1 else None
        square, whole = x, int(abs(exponent))
        while whole:
            if whole & 1:
                result = square if result is None else op.MUL(result, square)
            square, whole = op.MUL(square, square), whole >> 1
        return result if exponent > 0 else op.DIV(1, result)


class EmbeddingLookup(Lowering):
    """Turn an EMBEDDING_LOOKUP in a float table into GATHER."""

    name = "replace_embedding_lookup_with_gather"

    def pattern(self, ids: Expr, table: Expr) -> Expr:
        return ops.EMBEDDING_LOOKUP(ids.where(rank=1), table)

    def replacement(self, op: Patch, ids: Value, table: Value) -> Value:
        require(table.dtype.is_float, "the table is not of floats", table)
        return op.GATHER(table, ids, like=op.root.output)
