"""Writes a function of one quantized tensor in integer operators: a formula, or a look-up."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from circlepass.analysis.formulas import HUGE, Formula, X
from circlepass.analysis.functions import Curve
from circlepass.ir import Array, DType, Node, Quantization, Value
from circlepass.ops import Builder
from circlepass.ops.integer_kernels import fixed_params
from circlepass.ops.quantization import QuantParams, quant_params

_KEEP_PARAMS = ("MAXIMUM", "MINIMUM")
_SATURATED = {DType.INT8: 6.5, DType.UINT8: 6.5, DType.INT16: 11.5}
"""Past this argument, LOGISTIC and TANH saturate."""


def roomy(low: float, high: float, dtype: DType) -> QuantParams:
    """Span a range, with room: a 16-bit kernel that interpolates needs entries past both ends."""
    room = 1.125 if dtype is DType.INT16 else 1
    return QuantParams.spanning(room * low, room * high, dtype)


def template(params: QuantParams) -> Value:
    """Return a template for `like=` with these quantization parameters."""
    return Value(params.dtype, None, None, params.quantization)


def requantized(op: Builder, value: Value, params: QuantParams) -> Value:
    given = quant_params(value)
    if given == params:
        return value
    if given and {given.dtype, params.dtype} == {DType.UINT8, DType.INT16}:  # It has no kernel.
        value = op.QUANTIZE(value, like=template(signed(params if given.is_wide else given)))
    return op.QUANTIZE(value, like=template(params))


def signed(params: QuantParams) -> QuantParams:
    """For uint8, the int8 parameters that hold the same numbers."""
    is_unsigned = params.dtype is DType.UINT8
    return QuantParams(DType.INT8, params.scale, params.zero - 128) if is_unsigned else params


def changes_only_sign(node: Node) -> bool:
    """Whether it is a QUANTIZE between int8 and uint8 that keeps every number."""
    if node.op != "QUANTIZE":
        return False
    source, result = quant_params(node.input(0)), quant_params(node.output)
    return bool(source and result and source != result and signed(source) == signed(result))


def quantized_constant(op: Builder, numbers: ArrayLike, params: QuantParams | DType) -> Value:
    """Quantize a constant. Given only a type, choose the finest parameters."""
    numbers = np.asarray(numbers)
    if isinstance(params, DType):
        params = QuantParams.spanning(float(numbers.min()), float(numbers.max()), params)
    return op.constant(params.nearest(numbers), params.dtype, params.quantization)


def emit_formula(op: Builder, formula: Formula, x: Value, curve: Curve, dtype: DType) -> Value:
    """Build `formula` of `x` in `dtype`. Each inner tensor spans just what it can hold."""
    made: dict[Formula, Value] = {X: x}

    def own_params(part: Formula, reach: float) -> QuantParams:
        if part is X and curve.source.dtype is dtype:
            return curve.source
        numbers = part.at(curve.x)
        numbers = np.clip(numbers[np.abs(numbers) < HUGE], -reach, reach)
        return roomy(numbers.min(initial=0), numbers.max(initial=0), dtype)

    def emit(
        part: Formula | float, wanted: QuantParams | None = None, reach: float = HUGE
    ) -> Value:
        if not isinstance(part, Formula):
            return quantized_constant(op, part, wanted or dtype)
        if part not in made:
            params = wanted if wanted and wanted.dtype is dtype else own_params(part, reach)
            fixed = fixed_params(part.op, dtype)
            shared = params if part.op in _KEEP_PARAMS else None
            operands = [
                emit(e, shared, _SATURATED[dtype] if fixed else HUGE) for e in part.operands
            ]
            made[part] = op.call(part.op, *operands, like=template(fixed or params), **part.options)
        return requantized(op, made[part], wanted) if wanted else made[part]

    if formula is not X:
        made[X] = requantized(op, x, own_params(X, np.inf))
    return emit(formula, curve.result)


def padded_first(op: Builder, spread: Node, x: Value) -> Value | None:
    """Rebuild a SPACE_TO_BATCH_ND on `x` with its padding in a PAD, if that is constant."""
    pairs = np.reshape(spread.inputs[2].ints or (), (-1, 2))
    if not pairs.any() or x.rank is None:
        return None
    padded = op.PAD(x, [[0, 0], *pairs.tolist(), *[[0, 0]] * (x.rank - len(pairs) - 1)])
    like = Value(x.dtype, spread.output.shape, None, x.quantization)
    return op.SPACE_TO_BATCH_ND(padded, spread.inputs[1], (0 * pairs).tolist(), like=like)


def _by_cast(op: Builder, x: Value, dtype: DType = DType.INT32) -> Value | None:
    integers = op.CAST(x, like=Value(dtype, x.shape))
    return op.ADD(integers, 128) if x.dtype is DType.INT8 else integers


def _by_wide_cast(op: Builder, x: Value) -> Value | None:
    """This serves where a CAST to int32 would de-quantize."""
    return _by_cast(op, x, DType.INT64)


def _by_unsigned(op: Builder, x: Value) -> Value | None:
    """This serves where CAST takes no int8."""
    if x.dtype is not DType.INT8 or x.quantization is None:
        return None
    shifted = Quantization.of(x.quantization.scale, x.quantization.zero_point[0] + 128)
    return _by_cast(op, op.QUANTIZE(x, like=Value(DType.UINT8, x.shape, None, shifted)))


Positions = Callable[[Builder, Value], Value | None]
POSITIONS: tuple[Positions, ...] = (_by_cast, _by_wide_cast, _by_unsigned)
"""Each of these turns 8-bit values into positions in a table."""


def look_up(op: Builder, x: Value, table: Array, like: Value, positions: Positions) -> Value | None:
    """Gather from `table`, which has the quantized result for each value of `x`, lowest first."""
    places = positions(op, x)
    return places and op.GATHER(
        op.constant(table, like.dtype, like.quantization), places, like=like
    )
