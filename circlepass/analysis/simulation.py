"""Runs a stretch of quantized and float operators in NumPy, with their rounding or without it.

Each tensor holds the real numbers. All functions raise Undefined where the result is not certain.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from circlepass.ir import Array, Node, Value
from circlepass.ir.constants import dequantized
from circlepass.ops import ELEMENTWISE, SELECTS, compute, entry_of
from circlepass.ops.evaluation import expect
from circlepass.ops.integer_kernels import ignores_scales, is_bit_exact, run_kernel
from circlepass.ops.quantization import quant_params

CONVERSIONS = ("DEQUANTIZE", "QUANTIZE")
POINTWISE = frozenset(op for op in ELEMENTWISE if ":" not in op).union(CONVERSIONS, SELECTS)

Numbers: TypeAlias = Mapping[Value, Array]

_GATES = ("LOGISTIC", "TANH")
_LAST_BITS = 2.5e-7
"""Two units in the last place of a float32."""


def stored_numbers(value: Value) -> Array | None:
    """Return the real numbers of a dense constant, quantized or not."""
    return dequantized(value.array, value.quantization) if value.is_quantized else value.const


def sole_number(value: Value) -> float | None:
    """Like `Value.scalar`, but also for a constant that is quantized with one scale."""
    params, integers = quant_params(value), value.array
    if params is None:
        return value.scalar
    if integers is None or not integers.size or integers.flat[0] != integers.flat[-1]:
        return None
    return float(params.numbers(integers.flat[0])) if integers.min() == integers.max() else None


def unrounded(nodes: Sequence[Node], given: Numbers) -> Numbers:
    """Run the float reference: each result is clamped to its quantized range, and not rounded."""
    return _run(nodes, given, _clamped)


def intended(nodes: Sequence[Node], given: Numbers) -> Numbers:
    """Like `unrounded`, but a LOGISTIC or a TANH reaches 1, not a step short of it."""
    return _run(nodes, given, lambda n, a: (_real if n.op in _GATES else _clamped)(n, a))


def as_kernels(nodes: Sequence[Node], given: Numbers) -> Numbers:
    return _run(nodes, given, partial(_by_kernel, 0))


def certain(nodes: Sequence[Node], given: Numbers, result: Value) -> Array:
    """What LiteRT's own kernels give, bit for bit and in any build."""
    expect(all(is_bit_exact(n) or ignores_scales(n) for n in nodes if _is_integer_kernel(n)))
    exact = as_kernels(nodes, given)[result]  # At a factor of just 1/2, ties go a third way.
    for nudge in (-_LAST_BITS, _LAST_BITS):
        expect(np.array_equal(exact, _run(nodes, given, partial(_by_kernel, nudge))[result]))
    return exact


def rounded_once(nodes: Sequence[Node], given: Numbers) -> Numbers:
    """Round each result to nearest once, as XNNPACK does. LiteRT's own kernels round twice."""
    return _run(nodes, given, _nearest)


def as_xnnpack(nodes: Sequence[Node], given: Numbers) -> Numbers:
    """Like `rounded_once`, but an 8-bit QUANTIZE or LEAKY_RELU has its factor only to 1/256."""
    return _run(nodes, given, _by_coarse_factor)


def _run(
    nodes: Sequence[Node], given: Numbers, step: Callable[[Node, list[Array]], Array]
) -> Numbers:
    known = dict(given)
    with np.errstate(all="ignore"):
        for node in nodes:
            for value in node.inputs:
                if value not in known:
                    known[value] = _constant(node, value)
            known[node.output] = step(node, [known[each] for each in node.inputs])
    return known


def _constant(node: Node, value: Value) -> Array:
    if node.op in POINTWISE and (number := sole_number(value)) is not None:
        return np.asarray(number)
    numbers = stored_numbers(value)
    expect(numbers is not None)
    return np.asarray(numbers)


def _is_integer_kernel(node: Node) -> bool:
    """Whether it computes in integers. A select only moves them."""
    return node.op != "DEQUANTIZE" and node.inputs[0].is_quantized


def _stored(node: Node, operands: list[Array]) -> list[Array]:
    pairs = zip(map(quant_params, node.inputs), operands, strict=True)
    return [params.nearest(each) if params else each for params, each in pairs]


def _real(node: Node, operands: list[Array]) -> Array:
    if ignores_scales(node) and (params := quant_params(node.output)):
        whole = _computed(node, _stored(node, operands)).astype(np.int64)
        return params.numbers(whole.astype(params.dtype.numpy))
    return _computed(node, operands)


def _computed(node: Node, operands: list[Array]) -> Array:
    if node.op in CONVERSIONS:
        return operands[0]
    if node.op in SELECTS:
        return np.where(*operands)
    if node.op == "LOG" and _is_integer_kernel(node):
        return np.asarray(np.log(np.maximum(operands[0], 0)))
    if node.op in ELEMENTWISE:
        return compute(node.op, node.options, *operands)
    kernel = entry_of(node.op).evaluate
    assert kernel is not None
    return np.asarray(
        kernel(node, *(a.astype("f") if a.dtype.kind == "f" else a for a in operands))
    )


def _clamped(node: Node, operands: list[Array]) -> Array:
    numbers, params = _real(node, operands), quant_params(node.output)
    return np.asarray(np.clip(numbers, *params.range)) if params else numbers


def _nearest(node: Node, operands: list[Array]) -> Array:
    numbers, params = _real(node, operands), quant_params(node.output)
    return params.numbers(params.nearest(numbers)) if params else numbers


def _by_coarse_factor(node: Node, operands: list[Array]) -> Array:
    source, result = quant_params(node.inputs[0]), quant_params(node.output)
    is_narrow = source and result and source.dtype is result.dtype and not source.is_wide
    if not (source and result and is_narrow and node.op in ("LEAKY_RELU", "QUANTIZE")):
        return _nearest(node, operands)
    steps = np.rint(operands[0] / source.scale)
    slopes = np.where(steps < 0, node.options.get("alpha", 1), 1) * source.scale / result.scale
    rounded = np.floor(steps * np.rint(256 * slopes) / 256 + 0.5)
    return result.numbers(result.nearest(rounded * result.scale))


def _by_kernel(nudge: float, node: Node, operands: list[Array]) -> Array:
    params = quant_params(node.output)
    if ignores_scales(node):
        return _real(node, operands)
    if _is_integer_kernel(node) and (node.op in ELEMENTWISE or node.op == "QUANTIZE"):
        result = run_kernel(node, _stored(node, operands), nudge)
        return params.numbers(result) if params else result
    if params and nudge:
        expect((np.abs(operands[0]) < params.scale * 2**31).all())  # Else processors differ.
    result = _nearest(node, operands)
    is_float = result.dtype.kind == "f" and not params
    return np.asarray(result * (1 + nudge), np.float32).astype(np.float64) if is_float else result
