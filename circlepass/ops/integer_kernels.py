"""What LiteRT's own kernels make of quantized values, element by element.

tests/ops/test_integer_kernels.py compares each with LiteRT on every input. XNNPACK and tflite-micro
may be a step away.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from circlepass.ir import Activation, Array, DType, Node
from circlepass.ops import MOVEMENT
from circlepass.ops.entry import names
from circlepass.ops.evaluation import CLAMPS, compute, expect
from circlepass.ops.quantization import QuantParams, halved, multiplier, quant_params

_RECTIFIERS = {
    "RELU": (0, np.inf),
    "RELU6": (0, 6),
    "RELU_0_TO_1": (0, 1),
    "RELU_N1_TO_1": (-1, 1),
}
_TABLES = names("ELU EXP GELU LOG LOGISTIC TANH")
"""On 8 bits, each looks up the integer that is nearest to a result in float32."""
_INTERPOLATED = names("EXP GELU LOG RSQRT")
"""On 16 bits, each interpolates in a table of 513."""
_LACKING = {
    DType.INT8: names(""),
    DType.UINT8: names("ABS ELU EXP LOG RSQRT"),
    DType.INT16: names("ELU HARD_SWISH RELU_0_TO_1 RELU_N1_TO_1"),
}
_SELECTING = names("MAXIMUM MINIMUM")
_ORDERS = names("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL")
_ON_STORED_INTEGERS = names("BITCAST BITWISE_XOR CAST FLOOR_DIV FLOOR_MOD NEG RIGHT_SHIFT")
"""These kernels know no scale and no zero point. NEG even leaves the lowest value as it is."""
SHARE_A_SCALE = (MOVEMENT - {"CONCATENATION"}) | names(
    "AVERAGE_POOL_2D BATCH_TO_SPACE_ND FILL MAXIMUM MAX_POOL_2D MINIMUM RESIZE_BILINEAR "
    "RESIZE_NEAREST_NEIGHBOR SELECT SELECT_V2 SPACE_TO_BATCH_ND"
)
"""These kernels never rescale, which is real arithmetic only if all tensors have one scale."""


def ignores_scales(node: Node) -> bool:
    """Whether its kernel works on the stored integers, and so gives no real arithmetic's result."""
    if node.op not in SHARE_A_SCALE and node.op not in _ON_STORED_INTEGERS:
        return False
    schemes = {v.quantization for v in (*node.inputs, *node.outputs) if v.is_quantized}
    return len(schemes) > (node.op in SHARE_A_SCALE)


def fixed_params(op: str, dtype: DType) -> QuantParams | None:
    """Return the parameters that the result of `op` must have, if they are fixed."""
    if op not in ("LOGISTIC", "SOFTMAX", "TANH"):
        return None
    if dtype is DType.INT16:
        return QuantParams(dtype, 2.0**-15)
    lowest = -128 if dtype is DType.INT8 else 0
    if op == "TANH":
        return QuantParams(dtype, 2.0**-7, lowest + 128)
    return QuantParams(dtype, 2.0**-8, lowest)


def is_bit_exact(node: Node) -> bool:
    """Whether `run_kernel` is bit-exact. Otherwise its errors only have the right size."""
    x, result = quant_params(node.inputs[0]), quant_params(node.output)
    if x and x.is_wide and node.op in _TABLES:
        return False
    if node.op == "QUANTIZE" and x and result and not (x.is_wide or result.is_wide):
        return 2 * x.scale >= result.scale  # Below that, its vector loop and the rest differ.
    return node.op in _KERNELS or node.op in _TABLES or node.op in _ORDERS


def run_kernel(node: Node, operands: Sequence[Array], nudge: float = 0) -> Array:
    """The result for these inputs. It raises Undefined where the kernel would refuse or overflow.

    Builds differ in the last bits of what they work out in floats. To see whether those matter,
    `nudge` changes the result's scale by that part.
    """
    found = [quant_params(each) for each in node.inputs]
    params = [each for each in found if each is not None]
    expect(len(params) == len(found) and len({each.dtype for each in params}) == 1)
    steps = [integers - own.zero for integers, own in zip(operands, params, strict=True)]
    if node.op in _ORDERS:
        expect(not params[0].is_wide and max(each.scale for each in params) < 1)
        pairs = zip(steps, params, strict=True)
        return compute(node.op, {}, *(_times(each << 8, own.scale) for each, own in pairs))
    result = quant_params(node.output)
    assert result is not None
    expect(node.op == "QUANTIZE" or result.dtype is params[0].dtype)
    expect(node.op not in _LACKING[result.dtype])
    expect(not params[0].is_wide or result.dtype is not DType.UINT8)
    expect(fixed_params(node.op, result.dtype) in (None, result))
    if node.op not in _SELECTING:
        result = result._replace(scale=result.scale * (1 + nudge))
    if kernel := _KERNELS.get(node.op):
        bounds = CLAMPS.get(Activation(node.activation)) or _RECTIFIERS.get(node.op)
        low, high = result.nearest(bounds) if bounds else result.limits
        return np.asarray(np.clip(kernel(node, result, *params, *steps) + result.zero, low, high))
    if result.is_wide and node.op in _INTERPOLATED:
        return _interpolated(node, result, params[0], operands[0])
    expect(node.op != "RSQRT" or (steps[0] >= 0).all())
    numbers = [each * own.scale for each, own in zip(steps, params, strict=True)]
    real = compute(node.op, node.options, *numbers)
    # Past int32, what the conversion gives depends on the processor.
    expect(node.op != "EXP" or (real < result.scale * 2**31).all())
    return result.nearest(real)


def _times(whole: Array, factor: float) -> Array:
    """It rounds twice: after the fraction, and after the power of two."""
    fraction, shift = multiplier(factor)
    expect(shift < 31 and (np.abs(whole) < 2**31 >> max(shift, 0)).all())
    return halved(((whole << max(shift, 0)) * fraction + 2**30) >> 31, max(-shift, 0))


def _add(
    node: Node, result: QuantParams, a: QuantParams, b: QuantParams, first: Array, second: Array
) -> Array:
    if result.is_wide:  # With powers of two throughout, the kernel only shifts.
        expect(any(abs(np.log2(c.scale) - np.log2(c.scale).round()) > 2e-3 for c in (a, b, result)))
    room, common = 15 if result.is_wide else 20, 2 * max(a.scale, b.scale)
    factor = common / (2**room * result.scale)
    expect(factor < 0.999)
    first = _times(first << room, a.scale / common)
    second = _times(second << room, b.scale / common)
    return _narrowed(_times(first + second if node.op == "ADD" else first - second, factor), result)


def _multiply(
    _: Node, result: QuantParams, a: QuantParams, b: QuantParams, first: Array, second: Array
) -> Array:
    return _narrowed(_times(first * second, a.scale * b.scale / result.scale), result)


def _narrowed(steps: Array, result: QuantParams) -> Array:
    """On 8 bits, the vector loops wrap where the steps pass int16."""
    expect(result.is_wide or (np.abs(steps) < 2**15 - 256).all())
    return steps


def _choose(
    node: Node, result: QuantParams, a: QuantParams, b: QuantParams, first: Array, second: Array
) -> Array:
    expect(a == b == result)
    return compute(node.op, {}, first, second)


def _requantize(_: Node, result: QuantParams, x: QuantParams, steps: Array) -> Array:
    return _times(steps, x.scale / result.scale)


def _absolute(node: Node, result: QuantParams, x: QuantParams, steps: Array) -> Array:
    return _requantize(node, result, x, np.abs(steps))


def _leak(node: Node, result: QuantParams, x: QuantParams, steps: Array) -> Array:
    slope = x.scale * float(np.float32(node.option("alpha"))) / result.scale
    return np.where(steps < 0, _times(steps, slope), _requantize(node, result, x, steps))


def _hard_swish(_: Node, result: QuantParams, x: QuantParams, steps: Array) -> Array:
    """The kernel computes all of it in 16 bits."""

    def product(factor: float, whole: Array) -> Array:
        fraction = min((multiplier(factor)[0] + 2**15) >> 16, 2**15 - 1)
        return np.asarray((whole * fraction + 2**14) >> 15)

    def doubled(whole: Array, times: int) -> Array:
        return np.asarray(np.clip(whole << min(times, 16), -(2**15), 2**15 - 1))

    fine = steps << 7
    to_result, to_gate = x.scale / 128 / result.scale, x.scale / 128 * 2**15 / 3
    shift, gate_shift = multiplier(to_result)[1], multiplier(to_gate)[1]
    expect(-15 < shift <= 0 and gate_shift > -15)
    if gate_shift > 0:
        gate = doubled(product(to_gate, doubled(fine, gate_shift - 1)), 1)
    else:
        gate = halved(product(to_gate, fine), -gate_shift)
    whole = ((gate + 2**15) >> 1) * product(to_result, fine)
    return halved(np.sign(whole) * (np.abs(whole) >> 15), -shift)


def _interpolated(node: Node, result: QuantParams, x: QuantParams, integers: Array) -> Array:
    """Each entry is moved by half the error in the middle of its stretch."""
    places = np.linspace(*x.range, 1025)
    places = np.maximum(places, 0) if node.op == "RSQRT" else places
    real = result.nearest(compute(node.op, node.options, places))
    entries = real[::2] - np.append((real[:-1:2] + real[2::2]) / 4 - real[1::2] / 2, 0)
    return result.nearest(np.interp(integers / 128 + 256, np.arange(513), entries) * result.scale)


_KERNELS: dict[str, Callable[..., Array]] = {
    **dict.fromkeys(("QUANTIZE", *_RECTIFIERS), _requantize),
    **dict.fromkeys(("ADD", "SUB"), _add),
    **dict.fromkeys(_SELECTING, _choose),
    "ABS": _absolute,
    "HARD_SWISH": _hard_swish,
    "LEAKY_RELU": _leak,
    "MUL": _multiply,
}
