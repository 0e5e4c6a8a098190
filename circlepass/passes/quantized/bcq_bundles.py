"""The binary-coded weights that ONE's BCQ tools append to a model as extra outputs.

Output 0 is a header. The real outputs follow, and then one bundle of constants for each matrix.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from circlepass.ir import Array, DType, Graph, Value
from circlepass.rewrite import MatchFailure

_FIRST, _LAST = -1999999973, 1999999973
_VERSION = 1
_BUNDLE_SIZES = (7, 8)
"""The eighth output, the approximated weights, is of no use here."""
_SIGNS_PER_WORD = 32


@dataclass(frozen=True, eq=False)
class Bundle:
    scales: Value
    codes: Value
    clusters: Value
    """For each run of rows: how many bits each takes, and how many rows there are."""
    rows: int
    weights: Array
    """The float matrix as operators read it."""
    is_transposed: bool

    def stands_for(self, value: Value) -> bool:
        if value.dtype is not DType.FLOAT32 or value.shape != self.weights.shape:
            return False
        array = value.array
        starts_alike = array is not None and np.array_equal(array[:1], self.weights[:1])
        return array is not None and starts_alike and np.array_equal(array, self.weights)

    def fits(self, rows: int, columns: int) -> bool:
        words = -(-columns // _SIGNS_PER_WORD)
        return rows == self.rows and self.codes.dims[1:] == (words,)


def read_bundles(graph: Graph) -> tuple[tuple[Value, ...], list[Bundle]] | None:
    """The real outputs and the bundles, or None for a graph without the header."""
    first = graph.outputs[0] if graph.outputs else None
    header = first.ints if first and first.dtype is DType.INT32 else None
    if header is None or len(header) < 5 or (header[0], header[-1]) != (_FIRST, _LAST):
        return None
    version, count, size = header[1:4]
    if version != _VERSION:
        raise MatchFailure(
            f"version {version} of the BCQ data is unknown", first, is_unsupported=True
        )
    rest = graph.outputs[1 + count :]
    if not 0 < count < len(graph.outputs) or size not in _BUNDLE_SIZES or len(rest) % size:
        raise MatchFailure(
            "the BCQ header does not fit the model's outputs", first, is_unsupported=True
        )
    bundles = [_bundle(rest[start : start + size]) for start in range(0, len(rest), size)]
    return graph.outputs[1 : 1 + count], bundles


def _bundle(values: tuple[Value, ...]) -> Bundle:
    keeps_order, scales, codes, _, sizes, bits, weights = values[:7]
    matrix, row_counts, bit_counts = weights.array, sizes.ints or (), bits.ints or ()
    types = [(each.dtype, each.rank, each.is_const) for each in (scales, codes, weights)]
    if (
        types != [(DType.FLOAT32, 1, True), (DType.INT32, 2, True), (DType.FLOAT32, 2, True)]
        or matrix is None
        or keeps_order.scalar is None
        or not 0 < len(row_counts) == len(bit_counts)
    ):
        raise MatchFailure("a bundle of BCQ data is malformed", weights, is_unsupported=True)
    pairs = np.array([bit_counts, row_counts]).astype(np.int32).T
    clusters = Value.constant(pairs, f"{codes.name}/clusters")
    is_transposed = not keeps_order.scalar
    return Bundle(
        scales,
        codes,
        clusters,
        sum(row_counts),
        matrix.T if is_transposed else matrix,
        is_transposed,
    )
