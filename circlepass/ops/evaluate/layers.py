"""Kernels for float32 products, convolutions and softmax. Sums are taken in float64."""

from __future__ import annotations

import math
from itertools import product

import numpy as np

from circlepass.ir import Padding
from circlepass.ir.dtypes import Array
from circlepass.ir.node import Node
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops.evaluate.kernels import expect, finished, kernel

_MAX_PRODUCTS = 1 << 32
_MAX_TAPS = 1 << 12


def _wide(node: Node, depth: int, *operands: Array) -> list[Array]:
    """The operands as float64, if `depth` products for each result take seconds at most."""
    expect(depth * (node.output.size or 0) <= _MAX_PRODUCTS)
    expect(all(each.dtype == np.float32 and each.nbytes <= MAX_FOLDED_BYTES for each in operands))
    return [each.astype(np.float64) for each in operands]


def _biased(node: Node, sums: Array, bias: Array | None = None) -> Array:
    expect(bias is None or (bias.dtype == np.float32 and bias.size == sums.shape[-1]))
    return finished(node, (sums if bias is None else sums + bias.reshape(-1)).astype(np.float32))


@kernel("FULLY_CONNECTED")
def _fully_connected(node: Node, x: Array, weights: Array, bias: Array | None = None) -> Array:
    expect(not node.option("weights_format"))
    x, weights = _wide(node, weights.shape[1], x, weights)
    sums = x.reshape(-1, weights.shape[1]) @ weights.T
    return _biased(node, sums.reshape(node.output.shape or ()), bias)


@kernel("BATCH_MATMUL")
def _batch_matmul(node: Node, left: Array, right: Array) -> Array:
    left = left.swapaxes(-1, -2) if node.option("adj_x") else left
    right = right.swapaxes(-1, -2) if node.option("adj_y") else right
    left, right = _wide(node, left.shape[-1], left, right)
    return _biased(node, left @ right)


def _overlap(node: Node, axis: str, size: int, count: int, taps: int) -> list[tuple[slice, slice]]:
    """For each tap along one axis: the results that it adds to, and the inputs that it reads."""
    stride, dilation = node.option(f"stride_{axis}"), node.option(f"dilation_{axis}_factor")
    expect(stride > 0 and dilation > 0)
    padding = max(0, (count - 1) * stride + (taps - 1) * dilation + 1 - size)
    before = padding // 2 if node.option("padding") == Padding.SAME else 0
    pairs = []
    for offset in range(-before, taps * dilation - before, dilation):
        first = max(0, -(offset // stride))
        length = max(0, min(count, (size - 1 - offset) // stride + 1) - first)
        start = first * stride + offset
        pairs.append((slice(first, first + length), slice(start, start + length * stride, stride)))
    return pairs


@kernel("CONV_2D", "DEPTHWISE_CONV_2D")
def _convolution(node: Node, x: Array, weights: Array, bias: Array | None = None) -> Array:
    is_depthwise, taps = node.op == "DEPTHWISE_CONV_2D", math.prod(weights.shape[1:3])
    expect(taps <= _MAX_TAPS and (len(weights) == 1 or not is_depthwise))
    x, weights = _wide(node, taps * (1 if is_depthwise else x.shape[3]), x, weights)
    sums = np.zeros(node.output.shape or ())
    rows = _overlap(node, "h", x.shape[1], sums.shape[1], weights.shape[1])
    columns = _overlap(node, "w", x.shape[2], sums.shape[2], weights.shape[2])
    for (i, (to_rows, from_rows)), (j, (to_columns, from_columns)) in product(
        enumerate(rows), enumerate(columns)
    ):
        seen, tap = x[:, from_rows, from_columns], weights[:, i, j]
        term = seen.repeat(tap.size // x.shape[3], 3) * tap if is_depthwise else seen @ tap.T
        sums[:, to_rows, to_columns] += term
    return _biased(node, sums, bias)


@kernel("SOFTMAX")
def _softmax(node: Node, x: Array) -> Array:
    (x,) = _wide(node, 1, x)
    powers = np.exp((x - x.max(-1, keepdims=True)) * node.option("beta"))
    return _biased(node, powers / powers.sum(-1, keepdims=True))
