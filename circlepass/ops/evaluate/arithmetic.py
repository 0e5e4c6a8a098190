"""Kernels for elementwise operators, casts and reductions."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from circlepass.ir import ACTIVATION
from circlepass.ir.dtypes import Array
from circlepass.ir.node import Node
from circlepass.ops.elementwise import ELEMENTWISE, compute
from circlepass.ops.evaluate.kernels import expect, finished, kernel
from circlepass.ops.kinds import COMPARISONS, names

_EXACT_ON_INTEGERS = names("ABS ADD MAXIMUM MINIMUM MUL NEG POW SIGN SQUARE SQUARED_DIFFERENCE SUB")

_REDUCERS: dict[str, Callable[..., Any]] = {
    "MEAN": np.mean,
    "REDUCE_MAX": np.max,
    "REDUCE_MIN": np.min,
    "REDUCE_PROD": np.prod,
    "SUM": np.sum,
}


def _is_integer(*operands: Array) -> bool:
    """Whether they are integers rather than float32. Other types have no plain arithmetic."""
    (dtype,) = {each.dtype for each in operands}
    expect(dtype in (np.float32, np.int32, np.int64))
    return bool(dtype.kind == "i")


def _expect_no_overflow(estimate: Array, like: Array) -> None:
    expect((np.abs(estimate) < np.iinfo(like.dtype).max + 1).all())


@kernel(*ELEMENTWISE - COMPARISONS - {"DIV", "LOGICAL_NOT", "SELECT_V2"}, "CUSTOM:AddV2")
def _elementwise(node: Node, *operands: Array) -> Array:
    op, options = "ADD" if node.op == "CUSTOM:AddV2" else node.op, node.options | {ACTIVATION: 0}
    if _is_integer(*operands):
        expect(op in _EXACT_ON_INTEGERS)
        estimate = compute(op, options, *(each.astype(np.float64) for each in operands))
        _expect_no_overflow(estimate, operands[0])
    return finished(node, compute(op, options, *operands).astype(operands[0].dtype, copy=False))


@kernel(*COMPARISONS, "LOGICAL_NOT")
def _logic(node: Node, *operands: Array) -> Array:
    return compute(node.op, {}, *operands)


@kernel("DIV")
def _divide(node: Node, a: Array, b: Array) -> Array:
    if not _is_integer(a, b):
        return finished(node, a / b)
    expect(b.all() and (a > np.iinfo(a.dtype).min).all())
    return finished(node, (a - np.fmod(a, b)) // b)  # Towards zero, as in C.


@kernel("FLOOR_DIV", "FLOOR_MOD")
def _floored(node: Node, a: Array, b: Array) -> Array:
    is_integer = _is_integer(a, b)
    expect(b.all() and (not is_integer or (a > np.iinfo(a.dtype).min).all()))
    if node.op == "FLOOR_MOD":
        return finished(node, np.mod(a, b))
    return finished(node, np.floor(np.divide(a, b, dtype=np.float64)).astype(a.dtype))


@kernel("ADD_N")
def _add_all(node: Node, *operands: Array) -> Array:
    if _is_integer(*operands):
        _expect_no_overflow(reduce(np.add, operands, np.zeros(1)), operands[0])
    return finished(node, reduce(np.add, operands))


@kernel("PRELU")
def _prelu(node: Node, x: Array, alpha: Array) -> Array:
    expect(not _is_integer(x, alpha))
    return finished(node, np.where(x < 0, x * alpha, x))


@kernel("CAST")
def _cast(node: Node, x: Array) -> Array:
    dtype = np.dtype(node.output.dtype.numpy)
    expect("c" not in (x.dtype.kind, dtype.kind))
    if x.dtype.kind == "f" and dtype.kind in "iu":
        whole, limits = np.trunc(x.astype(np.float64)), np.iinfo(dtype.name)
        expect(((whole >= limits.min) & (whole < limits.max + 1)).all())
    return x.astype(dtype)


@kernel(*_REDUCERS, "REDUCE_ALL", "REDUCE_ANY")
def _reduce(node: Node, x: Array, axes: Array) -> Any:
    expect(x.size)
    along = {
        "axis": tuple({axis % x.ndim for axis in axes.reshape(-1).tolist()} if x.ndim else ()),
        "keepdims": bool(node.option("keep_dims")),
    }
    if node.op in ("REDUCE_ALL", "REDUCE_ANY"):
        test: Callable[..., Any] = np.all if node.op == "REDUCE_ALL" else np.any
        return test(x, **along)
    reducer = _REDUCERS[node.op]
    result = reducer(x.astype(np.float64), **along)
    if _is_integer(x):
        expect(node.op != "MEAN")
        _expect_no_overflow(result, x)
        result = reducer(x, **along)
    return finished(node, result.astype(x.dtype))


@kernel("ARG_MAX", "ARG_MIN")
def _arg_extreme(node: Node, x: Array, axis: Array) -> Any:
    expect(not np.isnan(x).any())
    places = x.argmax(axis.item()) if node.op == "ARG_MAX" else x.argmin(axis.item())
    return places.astype(node.output.dtype.numpy)


@kernel("CUMSUM")
def _cumulative_sum(node: Node, x: Array, axis: Array) -> Array:
    if _is_integer(x):
        _expect_no_overflow(np.abs(x.astype(np.float64)).sum(axis.item()), x)
    order = slice(None, None, -1 if node.option("reverse") else 1)
    sums = np.cumsum(np.moveaxis(x, axis.item(), 0)[order], 0, x.dtype)
    if node.option("exclusive"):
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return finished(node, np.moveaxis(sums[order], 0, axis.item()))


@kernel("RANGE")
def _range(node: Node, start: Array, limit: Array, step: Array) -> Array:
    expect(step and (start <= limit if step > 0 else start >= limit))
    steps = np.full(node.output.size or 0, step.item(), start.dtype)
    steps[:1] = start
    return np.cumsum(steps, dtype=start.dtype)  # The runtime adds step by step, rounding each time.
