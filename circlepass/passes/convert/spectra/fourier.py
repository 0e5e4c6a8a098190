"""Discrete Fourier transforms of any length, as products with tables of sines and cosines.

A short transform is one product. A longer one is factored as by Cooley and Tukey, and one of a
large prime length becomes a convolution, as by Bluestein. All tensors on the way have rank 4 and a
batch of 1, which every runtime takes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import isqrt, prod

import numpy as np

from circlepass.ir import DYNAMIC, Array, Value
from circlepass.ops import padded
from circlepass.passes.common.views import cropped, matrices_transposed, reshaped
from circlepass.passes.convert.flex import sizes
from circlepass.passes.convert.spectra.pairs import Pair, added, times
from circlepass.rewrite import Patch, require

FORWARD, INVERSE = -1, 1
"""The sign of the exponent."""

_LARGEST_TABLE = 10_000
"""A transform whose tables would have more numbers is factored."""
_LONGEST = 1 << 20


def transform(op: Patch, x: Pair, lengths: Sequence[int], sign: int, is_real: bool) -> Pair:
    """Transform the last one or two axes, after cutting or padding them to `lengths`.

    With `is_real`, the spectrum lacks the upper half of its last axis, which mirrors the lower.
    """
    source, rank = x.some, len(lengths)
    require(len(source.dims) >= rank, "the rank of this value is too low or not known", source)
    require(min(source.dims[-rank:]) > 0, "the shape is dynamic", source)
    require(0 < min(lengths) <= max(lengths) <= _LONGEST, "a length is out of range")
    height, width = padded(tuple(lengths), 2)
    bins = width // 2 + 1 if is_real else width
    given, made = (width, bins) if sign == FORWARD else (bins, width)
    x = _grouped(op, x, *padded(source.dims[-rank:], 2))
    x = _cut(op, _cut(op, x, 2, height), 3, given)
    gains = np.ones(x.some.dims[3])
    if sign == INVERSE:
        is_mirrored = is_real & (2 * np.arange(gains.size) % width != 0)
        gains = (1 + is_mirrored) / (height * width)
    # An offset would drown the other digits in rounding, so it is transformed apart.
    offset = x.each(lambda part: op.MEAN(part, [2, 3], keep_dims=True))
    flat = np.outer(
        _response(np.ones(x.some.dims[2]), height, sign), _response(gains, width, sign)[:made]
    )
    x = Pair(*(part and op.SUB(part, mean) for part, mean in zip(x, offset, strict=True)))
    if sign == FORWARD:
        x = _along_height(op, _along_width(op, x, width, sign, made), height, sign)
    else:
        x = _along_height(op, times(op, x, Pair.of(op, gains)), height, sign)
        x = _along_width(op, x, width, sign, made)
    offset = _product(op, _grouped(op, offset, 1), np.trim_zeros(flat.ravel(), "b")[:, None])
    x = Pair(*map(partial(added, op), _grouped(op, x, flat.size), _padded(op, offset, flat.size)))
    batch = sizes.sizes_of(op, source)[:-rank]
    shape = sizes.apart([*batch, *(height, made)[-rank:]])
    return x.each(lambda part: sizes.reshaped(op, part, *shape))


def _response(row: Array, length: int, sign: int) -> Array:
    """The transform of a constant row, with exact zeros."""
    found: Array = np.fft.fft(row / row[0], length).round(9) * row[0]
    return found if sign == FORWARD else found.conj()


def _along_width(op: Patch, x: Pair, length: int, sign: int, count: int) -> Pair:
    height, width = x.some.dims[2:]
    return _grouped(op, _of_rows(op, _grouped(op, x, width), length, sign, count), height, count)


def _along_height(op: Patch, x: Pair, length: int, sign: int) -> Pair:
    if length == 1:
        return x
    return _swapped(op, _along_width(op, _swapped(op, x), length, sign, length))


def _of_rows(op: Patch, x: Pair, length: int, sign: int, count: int) -> Pair:
    """The first `count` results for each row. Rows that are shorter than `length` end in zeros."""
    given = x.some.dims[3]
    if 2 * sum(map(bool, x)) * given * count > _LARGEST_TABLE:
        factor = max(n for n in range(1, isqrt(length) + 1) if length % n == 0)
        if factor == 1:
            return _by_convolution(op, x, length, sign, count)
        return _in_two_stages(op, x, length // factor, factor, sign, count)
    return _product(op, x, _roots(np.outer(range(count), range(given)), length, sign))


def _product(op: Patch, x: Pair, table: Array) -> Pair:
    """Multiply each row by a complex matrix, which has a row for each result."""
    parts = [part for part in x if part]
    table = np.hstack([unit * table for unit, part in zip((1, 1j), x, strict=True) if part])
    rows = op.CONCATENATION(*parts, axis=3) if parts[1:] else parts[0]
    return Pair.of(op, table).each(
        lambda weights: op.FULLY_CONNECTED(rows, weights, None, keep_num_dims=True)
    )


def _in_two_stages(op: Patch, x: Pair, first: int, second: int, sign: int, count: int) -> Pair:
    """Take each row as a matrix with `second` columns. Transform the columns, and then the rows."""
    height = -(-x.some.dims[3] // second)
    x = _swapped(op, _grouped(op, _padded(op, x, height * second), height, second))
    inner = min(first, count)
    x = _of_rows(op, _grouped(op, x, height), first, sign, inner)
    twiddles = _roots(np.outer(range(second), range(inner)).ravel(), first * second, sign)
    x = times(op, _grouped(op, x, second * inner), Pair.of(op, twiddles))
    x = _swapped(op, _grouped(op, x, second, inner))
    outer = -(-count // first)
    x = _of_rows(op, _grouped(op, x, second), second, sign, outer)
    x = _swapped(op, _grouped(op, x, inner, outer))
    return _cut(op, _grouped(op, x, outer * inner), 3, count)


def _by_convolution(op: Patch, x: Pair, length: int, sign: int, count: int) -> Pair:
    """2jk is j² + k² - (k - j)², so the transform is a convolution between two chirps."""
    given = x.some.dims[3]
    wide = 1 << (given + count - 2).bit_length()
    distances = np.arange(wide)
    distances[count:] -= wide
    kernel = np.fft.fft(_roots(distances**2, 2 * length, -sign)) / wide
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    x = _of_rows(op, times(op, x, Pair.of(op, chirp[:given])), wide, FORWARD, wide)
    x = _of_rows(op, times(op, x, Pair.of(op, kernel)), wide, INVERSE, count)
    return times(op, x, Pair.of(op, chirp[:count]))


def _roots(powers: Array, length: int, sign: int) -> Array:
    """Powers of the root of unity. Rounding makes those on the axes exact."""
    return np.asarray(np.exp(sign * 2j * np.pi * (powers % length) / length)).round(14)


def _grouped(op: Patch, x: Pair, *last: int) -> Pair:
    """View at rank 4, with these sizes last and all others in one axis."""
    size = x.some.size
    shape = padded((DYNAMIC if size is None else size // prod(last), *last))
    return x.each(lambda part: reshaped(op, part, shape))


def _swapped(op: Patch, x: Pair) -> Pair:
    height, width = x.some.dims[2:]
    if 1 in (height, width):
        return _grouped(op, x, width, height)
    return x.each(lambda part: matrices_transposed(op, part))


def _cut(op: Patch, x: Pair, axis: int, most: int) -> Pair:
    if x.some.dims[axis] <= most:
        return x
    return x.each(lambda part: cropped(op, part, {axis: (0, most)}))


def _padded(op: Patch, x: Pair, width: int) -> Pair:
    def longer(part: Value) -> Value:
        return op.PAD(part, [(0, 0), (0, 0), (0, 0), (0, width - part.dims[3])])

    return x if x.some.dims[3] == width else x.each(longer)
