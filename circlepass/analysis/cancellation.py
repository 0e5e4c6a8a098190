"""Finds weights that take differences, such as [-1, 1], a Sobel kernel, or a row of mean 0.

Their terms cancel an offset that the inputs share, as of air pressure or a latitude, so the result
can be any number of times smaller than the terms. Among many trained rows some nearly do that by
chance. A row counts only where chance does not explain it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from circlepass.ir import Array, DType, Node, Value
from circlepass.ir.constants import dequantized, is_unpacked, packed_form, stored_elements
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import LAYERS, data

_NEARLY_ZERO = 2.0**-10
"""A row sums to zero if its sum is below this share of its length, also after float16 rounding."""
_ROUND_BITS = 5
"""A weight with no more significant bits, such as 2, -0.5 or 30, gives exact products."""
_COARSE_BITS = 11
"""Weights that were float16, bfloat16 or integers are often round, or opposite, by chance."""
_FEW = 4
_CHUNK = 1 << 18
_OUTPUT_AXIS = {"CONV_3D": -1, "CONV_3D_TRANSPOSE": -2, "DEPTHWISE_CONV_2D": -1}


@dataclass(frozen=True)
class WeightedSums:
    """A float layer with fixed weights, as one sum of products for each output channel."""

    node: Node
    source: Value
    weights: Value
    bias: Value

    @staticmethod
    def of(node: Node) -> WeightedSums | None:
        if node.op not in LAYERS or node.output.dtype is not DType.FLOAT32:
            return None
        source, weights = data(node), node.input(1)
        if node.op == "BATCH_MATMUL" and is_unpacked(source):
            source, weights = weights, source
        is_float = weights.dtype is DType.FLOAT32 and (weights.rank or 0) > 1 and weights.size
        if not is_float or not is_unpacked(weights) or is_unpacked(source):
            return None
        return WeightedSums(node, source, weights, node.input(3 if "TRANSPOSE" in node.op else 2))

    @property
    def identity(self) -> Hashable:
        """A key that is equal for layers that surely add the same products. It reads no weights."""
        stored, bias = packed_form(self.weights), packed_form(self.bias)
        shape = self.weights.dims
        lengths = shape[-2:] if self.node.op == "BATCH_MATMUL" else shape[self._axis]
        scales = id(stored.quantization)
        return stored.buffer, scales, bias.buffer or bias, self._axis, lengths

    @property
    def _axis(self) -> int:
        """The axis of the weights that runs over the sums."""
        if self.node.op != "BATCH_MATMUL":
            return _OUTPUT_AXIS.get(self.node.op, 0)
        if self.weights is self.node.inputs[0]:
            return -1 if self.node.option("adj_x") else -2
        return -2 if self.node.option("adj_y") else -1

    def _rows(self) -> Array | None:
        """The weights as [sums, taps, channels], in the type in which they are stored."""
        stored = packed_form(self.weights)
        numbers = stored.array
        if stored.is_quantized and not stored.sparsity:
            is_modest = 4 * (stored.size or 0) <= MAX_FOLDED_BYTES
            numbers = (
                dequantized(stored_elements(stored), stored.quantization) if is_modest else None
            )
        if numbers is None:
            return None
        if self.node.op == "BATCH_MATMUL":
            rows = np.moveaxis(numbers, self._axis, -2)
            return rows.reshape(-1, 1, rows.shape[-1])
        rows = np.moveaxis(numbers, self._axis, 0)
        return rows.reshape(len(rows), -1, 1 if self.node.op[0] == "D" else rows.shape[-1])

    def takes_differences(self) -> bool:
        if (rows := self._rows()) is None:
            return False
        is_coarse = packed_form(self.weights).is_quantized or all(
            _fit(part, _COARSE_BITS).all() for part in _chunks(rows)
        )
        if any(_hold_stencil(part.reshape(len(part), -1), is_coarse) for part in _chunks(rows)):
            return True
        # Each input channel may have an offset of its own, which only its own taps cancel.
        groupings = [(1, 2), (1,)] if min(rows.shape[1:]) > 1 else [(1, 2)]
        return any(_sum_to_zero(rows, axes, is_coarse) for axes in groupings)

    def has_round_weights(self) -> bool:
        rows = self._rows()
        return rows is not None and all(_fit(part, _ROUND_BITS).all() for part in _chunks(rows))

    def repeats(self, other: WeightedSums) -> bool:
        """Whether each of its sums rounds as one of `other` does, or has only lost the bias."""
        known = {(terms, start) for terms, bias in other._sums() for start in (bias, 0.0)}
        return bool(known) and self._rows() is not None and known.issuperset(self._sums())

    def _sums(self) -> Iterator[tuple[bytes, float]]:
        """The weights other than 0, in order, and the bias: up to a sign and a power of two."""
        rows, biases = self._rows(), self.bias.const if self.bias else np.zeros(1)
        if rows is None or biases is None or biases.size not in (1, len(rows)):
            return
        for row, bias in zip(rows, np.broadcast_to(biases.reshape(-1), len(rows)), strict=True):
            terms = row[row != 0].astype(np.float64)
            unit = np.copysign(2.0 ** np.frexp(terms[0])[1], terms[0]) if terms.size else 1.0
            yield (terms / unit).tobytes(), float(bias / unit)


def _chunks(rows: Array) -> Iterator[Array]:
    count = max(1, _CHUNK // rows[0].size)
    for start in range(0, len(rows), count):
        yield np.ascontiguousarray(rows[start : start + count], np.float32)


def _fit(numbers: Array, bits: int) -> Array:
    return np.asarray(numbers.view(np.uint32) & ((1 << 24 - bits) - 1) == 0)


def _hold_stencil(rows: Array, is_coarse: bool) -> bool:
    """Whether weights that were set by hand cancel, whatever else their row holds."""
    is_used, fits = rows != 0, _fit(rows, _ROUND_BITS)
    is_round = fits & is_used & (fits.all(1, keepdims=True) | (not is_coarse))
    is_sparse = np.count_nonzero(is_used, 1) <= (2 if is_coarse else _FEW)
    places = np.flatnonzero(is_sparse | (np.count_nonzero(is_round, 1) > 1))
    rows, is_round = rows[places], is_round[places]
    with np.errstate(all="ignore"):
        if (is_round.any(1) & (rows.sum(1, np.float64, where=is_round) == 0)).any():
            return True
    is_chosen = is_round | (is_sparse[places, None] & is_used[places])
    # A row's number and a weight's magnitude make one key.
    keys = np.arange(len(rows), dtype=np.int64)[:, None] << 32 | np.abs(rows).view(np.uint32)
    return bool(np.isin(keys[is_chosen & (rows > 0)], keys[is_chosen & (rows < 0)]).any())


def _sum_to_zero(rows: Array, axes: tuple[int, ...], is_coarse: bool) -> bool:
    """Of n random rows, the k-th smallest sum is about k / n of its row's length.

    The fewer rows are near 0, the nearer they must be. One random layer in 10,000 passes.
    """
    small, count = [], 0
    for part in _chunks(rows):
        with np.errstate(all="ignore"):
            lengths = np.sqrt(np.square(part, dtype=np.float64).sum(axes))
            ratios = np.abs(part.sum(axes, np.float64)) / lengths
        small.append(ratios[ratios <= _NEARLY_ZERO])
        count += int(np.count_nonzero(lengths))
    resolution = 2.0 ** -(2 + (_COARSE_BITS if is_coarse else 24))
    found = np.sort(np.concatenate(small)).clip(resolution)
    shares = np.arange(1, found.size + 1) / max(count, 1)
    return bool((found <= _NEARLY_ZERO * shares * shares.clip(1 / 8)).any())
