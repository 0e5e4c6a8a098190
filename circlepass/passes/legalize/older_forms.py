"""Options and types that operators learnt late, in the terms that they had before."""

from functools import partial

import numpy as np

from circlepass.ir import DYNAMIC, DType, Padding, Quantization
from circlepass.limits import MAX_DIMENSION
from circlepass.ops import CLAMPS, data
from circlepass.patterns import Expr, Node, Patch, Value, ops, require
from circlepass.rewrite import Lowering, MatchFailure, Numbers, Pass

_MAX_GROUPS = 64


class UnstatedBiasType(Lowering):
    """Without the option, a 16-bit layer sums in the type of its bias, so it needs one."""

    numbers = Numbers.QUANTIZED

    def pattern(self) -> Expr:
        return ops("CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV").named("layer")

    def replacement(self, op: Patch, layer: Node) -> Value | None:
        stated = layer.option("quantized_bias_type")
        if not stated or layer.output.dtype is not DType.INT16:
            return None
        place = 3 if layer.op == "TRANSPOSE_CONV" else 2
        bias = layer.input(place)
        is_wide = stated == DType.INT64 and (not bias or bias.dtype is DType.INT64)
        require(is_wide, "a sum in int64 would round another way", layer.output)
        inputs = [*layer.inputs[:place], bias or _zero_bias(op, layer)]
        return op.clone(layer, inputs, like=layer.output, quantized_bias_type=0)


def _zero_bias(op: Patch, layer: Node) -> Value:
    x, weights = data(layer), layer.inputs[1]
    given, scheme = (require(v.quantization, "it has no scale", v) for v in (x, weights))
    units = require(weights.static_shape, "the number of channels is not fixed", weights)[0]
    wide = DType.INT32 if x.dtype is DType.INT8 else DType.INT64
    return op.constant(np.zeros(units), wide, Quantization.of(given.scale * scheme.scale))


class SeparateActivation(Lowering):
    def pattern(self) -> Expr:
        return ops.TRANSPOSE_CONV.named("layer")

    def replacement(self, op: Patch, layer: Node) -> Value | None:
        if layer.activation not in CLAMPS:
            return None
        return op.activated(op.clone(layer, like=layer.output, fused_activation_function=0))


class SeparateGroups(Lowering):
    numbers = Numbers.QUANTIZED
    trusts_sizes = True  # The number of channels says how many groups there are.

    def pattern(self) -> Expr:
        return ops.CONV_2D.named("layer")

    def replacement(self, op: Patch, layer: Node) -> Value | None:
        x, weights, bias = map(layer.input, range(3))
        given, taken = ((each.shape or (DYNAMIC,))[-1] for each in (x, weights))
        if not 0 < taken < given or given % taken:
            return None
        count = given // taken
        require(count <= _MAX_GROUPS, f"it has more than {_MAX_GROUPS} groups", layer.output)
        require(not weights.dims[0] % count, "the groups differ in size", weights)
        groups = op.node("SPLIT", [3, x], {"num_splits": count}).outputs
        parts = zip(groups, _cut(op, weights, count), _cut(op, bias, count), strict=True)
        results = [op.clone(layer, inputs) for inputs in parts]
        return op.CONCATENATION(*results, axis=3, like=layer.output)


def _cut(op: Patch, constant: Value, count: int) -> list[Value]:
    """Cut into equal parts along the first axis, which are stored as the constant is."""
    if not constant:
        return [constant] * count
    unpacking = constant.made_by("DEQUANTIZE")
    stored = unpacking.input(0) if unpacking else constant
    numbers, scheme = stored.array, stored.quantization
    if numbers is None or (scheme and (scheme.details or scheme.axis)):
        raise MatchFailure("this is no plain constant", constant)
    schemes = [scheme] * count
    if scheme and scheme.scale.size > 1:
        zero_points = np.broadcast_to(scheme.zero_point, scheme.scale.shape)
        pairs = zip(np.split(scheme.scale, count), np.split(zero_points, count), strict=True)
        schemes = [Quantization.of(*pair) for pair in pairs]
    pieces = zip(np.split(numbers, count), schemes, strict=True)
    parts = [op.constant(piece, quantization=each) for piece, each in pieces]
    return parts if stored is constant else [op.DEQUANTIZE(part) for part in parts]


class DenseAsConvolution(Lowering):
    """An integer CONV_2D has always taken a scale for each channel."""

    numbers = Numbers.QUANTIZED
    dtype = DType.INT8

    def pattern(self) -> Expr:
        return ops.FULLY_CONNECTED.named("layer")

    def replacement(self, op: Patch, layer: Node) -> Value | None:
        (x, weights, bias), result = map(layer.input, range(3)), layer.output
        given, scheme = x.quantization, weights.quantization
        if x.dtype is not self.dtype or not given or not scheme or scheme.per_tensor:
            return None
        is_plain = weights.buffer and not (weights.sparsity or scheme.details or scheme.axis)
        require(is_plain and result.dtype is x.dtype, "the weights are no plain constant", weights)
        stated = layer.option("quantized_bias_type")
        require(not stated or (bias and bias.dtype == stated), "it states a bias type", result)
        units, depth = weights.dims
        bias = bias or _zero_bias(op, layer)
        kernel = Value(weights.dtype, (units, 1, 1, depth), None, scheme, weights.buffer)
        convolved = partial(
            op.CONV_2D,
            like=Value(result.dtype, None, None, result.quantization),
            fused_activation_function=op.take_activation(layer),
            padding=Padding.VALID,
            stride_h=1,
            stride_w=1,
        )
        if x.rank == result.rank == 4:
            return convolved(x, kernel, bias, like=result)
        if x.rank == result.rank == 3:
            sums = convolved(op.EXPAND_DIMS(x, 1), kernel, bias)
            return op.SQUEEZE(sums, squeeze_dims=(1,), like=result)
        shape = (DYNAMIC, units) if result.rank == 2 else result.shape
        if shape is None or shape.count(DYNAMIC) > 1:
            raise MatchFailure("the result's shape is not known", result)
        sums = convolved(op.RESHAPE(x, [1, 1, -1, depth]), kernel, bias)
        return op.RESHAPE(sums, shape, like=result)


class WideDenseAsConvolution(DenseAsConvolution):
    """On 16 bits the two kernels scale their sums with different precision."""

    numbers = Numbers.REQUANTIZED
    dtype = DType.INT16


class BoolsAsIntegers(Lowering):
    numbers = Numbers.EXACT

    def pattern(self) -> Expr:
        return ops("GATHER", "GATHER_ND", "PAD", "PADV2", "TRANSPOSE").named("move")

    def replacement(self, op: Patch, move: Node) -> Value | None:
        if move.output.dtype is not DType.BOOL:
            return None
        # tflite-micro gathers and transposes no int32.
        wide = DType.FLOAT32 if move.op in ("GATHER", "TRANSPOSE") else DType.INT32
        inputs = [
            op.CAST(each, like=Value(wide, each.shape)) if each.dtype is DType.BOOL else each
            for each in move.inputs
        ]
        moved = op.clone(move, inputs, like=Value(wide, move.output.shape))
        return op.CAST(moved, like=move.output)


class NarrowPaddings(Lowering):
    numbers = Numbers.EXACT

    def pattern(self) -> Expr:
        return ops("PAD", "PADV2").named("pad")

    def replacement(self, op: Patch, pad: Node) -> Value | None:
        x, sizes, *fill = pad.inputs
        if sizes.dtype is not DType.INT64:
            return None
        widths = require(sizes.ints, "the sizes are computed", sizes)
        require(max(map(abs, widths)) <= MAX_DIMENSION, "the sizes are out of range", sizes)
        narrow = op.constant(np.reshape(widths, (-1, 2)), DType.INT32)
        return op.clone(pad, [x, narrow, *fill], like=pad.output)


class IntegerAbs(Lowering):
    numbers = Numbers.EXACT

    def pattern(self, x: Expr) -> Expr:
        return ops.ABS(x.where(dtype="int32"))

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.MAXIMUM(x, op.NEG(x))


class NarrowNegation(Lowering):
    """The kernel negates the stored integers, whatever their scale, and wraps as a CAST does."""

    numbers = Numbers.QUANTIZED

    def pattern(self, x: Expr) -> Expr:
        return ops.NEG(x.where(lambda value: value.dtype in (DType.INT8, DType.INT16)))

    def replacement(self, op: Patch, x: Value) -> Value:
        wide = op.CAST(x, like=Value(DType.INT32, x.shape))
        return op.CAST(op.SUB(0, wide), like=op.root.output)


class Sign(Lowering):
    numbers = Numbers.EXACT

    def pattern(self, x: Expr) -> Expr:
        return ops.SIGN(x.where(lambda value: value.dtype in (DType.FLOAT32, DType.INT32)))

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.SUB(op.CAST(op.GREATER(x, 0), like=x), op.CAST(op.LESS(x, 0), like=x))


class UnitClamp(Lowering):
    def pattern(self, x: Expr) -> Expr:
        return ops.RELU_0_TO_1(x)

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.RELU(op.RELU_N1_TO_1(x))


PASSES = [
    Pass(
        "use_older_forms",
        "Lower what older runtimes lack: grouped CONV_2D, per-channel integer FULLY_CONNECTED, a "
        "TRANSPOSE_CONV's activation, an explicit bias type, moves of bool, int64 "
        "paddings, ABS on int32, NEG on 8 or 16 bits, and SIGN.",
        *(UnstatedBiasType, SeparateActivation, SeparateGroups),
        *(DenseAsConvolution, WideDenseAsConvolution),
        *(BoolsAsIntegers, NarrowPaddings, IntegerAbs, NarrowNegation, Sign),
    ),
    Pass("decompose_relu_0_to_1", "Lower a float RELU_0_TO_1 to RELU_N1_TO_1 and RELU.", UnitClamp),
]
