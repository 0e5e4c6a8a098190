"""Any linear layer as a grouped convolution, and the sums and products of those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import gcd

import numpy as np

from circlepass.ir import Array, Shape
from circlepass.limits import MAX_FOLDED_BYTES
from circlepass.ops import Window
from circlepass.passes.reparameterize.windows import HOLES, in_a_row, side_by_side
from circlepass.rewrite import require

POINT = (Window(), Window())


@dataclass(frozen=True)
class Form:
    """A convolution without its numbers, which are costly to work out."""

    inputs: int
    outputs: int
    groups: int
    windows: tuple[Window, ...] = POINT
    pads_between: bool = False
    """It is a product, whose second factor reads padding."""

    @property
    def shape(self) -> Shape:
        return self.outputs, *(each.taps for each in self.windows), self.inputs // self.groups

    @property
    def is_diagonal(self) -> bool:
        return self.inputs == self.outputs == self.groups

    def then(self, second: Form, sizes: Shape) -> Form:
        """`sizes` are the height and the width of the input."""
        groups = min(self.groups, second.groups)
        require(groups == gcd(self.groups, second.groups), HOLES)
        windows, padded = zip(*map(in_a_row, self.windows, second.windows, sizes), strict=True)
        return Form(self.inputs, second.outputs, groups, windows, any(padded))


def _taps(part: Window, shift: int, whole: Window) -> slice:
    """The taps of `whole` that `part` has, if it starts `shift` inputs into it."""
    step = max(1, part.dilation // whole.dilation)
    first = shift // whole.dilation
    return slice(first, first + (part.taps - 1) * step + 1, step)


def summed(forms: Sequence[Form], sizes: Shape) -> tuple[Form, list[tuple[slice, slice]]]:
    """The form of their sum, and where the taps of each lie in it.

    Each of its weights stands for one of theirs: a zero put in would turn an infinity into NaN.
    """
    (rows, tops), (columns, lefts) = (
        side_by_side([each.windows[axis] for each in forms], sizes[axis]) for axis in (0, 1)
    )
    places = [
        (_taps(each.windows[0], top, rows), _taps(each.windows[1], left, columns))
        for each, top, left in zip(forms, tops, lefts, strict=True)
    ]
    groups, covered = gcd(*(each.groups for each in forms)), np.zeros((rows.taps, columns.taps))
    for each, place in zip(forms, places, strict=True):
        covered[place] += each.groups == groups
    require(covered.all(), HOLES)
    return Form(forms[0].inputs, forms[0].outputs, groups, (rows, columns)), places


@dataclass(frozen=True)
class Kernel:
    form: Form
    weights: Array
    """The weights have the shape of the form."""
    bias: Array
    weight_terms: Array
    bias_terms: Array
    """For each output, how large the terms are that went into its weights, and into its bias."""

    @staticmethod
    def of(form: Form, weights: Array, bias: Array | None = None) -> Kernel:
        none = np.zeros(form.outputs)
        return Kernel(form, weights, none if bias is None else bias, none, none)

    @property
    def row_sizes(self) -> Array:
        return np.asarray(np.abs(self.weights).max((1, 2, 3)), np.float64)

    def then(self, second: Kernel, sizes: Shape) -> Kernel:
        form = self.form.then(second.form, sizes)
        reason = "the first layer's bias would leak into the second one's padding"
        require(not (form.pads_between and self.bias.any()), reason)
        require(4 * np.prod(form.shape) <= MAX_FOLDED_BYTES, "the weights are too large")
        weights = np.zeros(form.shape)
        for tap in product(*(range(each.taps) for each in second.form.windows)):
            rows, columns = (
                _taps(inner, n * outer.dilation * inner.stride, whole)
                for n, inner, outer, whole in zip(
                    tap, self.form.windows, second.form.windows, form.windows, strict=True
                )
            )
            weights[:, rows, columns] += self._mixed(
                second, second.weights[:, tap[0], tap[1]], form.groups
            )
        shift, squares = second._on_constant(self.bias), replace(second, weights=second.weights**2)
        sizes_before = (
            np.maximum(self.row_sizes, self.weight_terms),
            np.maximum(np.abs(self.bias), self.bias_terms),
        )
        weight_terms, bias_terms = (np.sqrt(squares._on_constant(v**2)) for v in sizes_before)
        if not second.form.is_diagonal:  # Small weights are no excuse: a norm may scale them up.
            bias_terms = np.maximum(bias_terms, sizes_before[1].max())
        bias_terms = np.maximum(bias_terms, np.abs(shift))
        return Kernel(form, weights, shift + second.bias, weight_terms, bias_terms)

    def _mixed(self, second: Kernel, tap: Array, groups: int) -> Array:
        """These weights, followed by one `tap` of the second kernel."""
        tap, (outputs, depth) = tap.astype(np.float64), tap.shape
        _, height, width, _ = self.form.shape
        if second.form.is_diagonal:
            return np.asarray(self.weights * tap[:, None, None])
        if self.form.is_diagonal:
            factors = self.weights.reshape(groups, 1, depth, height, width).transpose(0, 1, 3, 4, 2)
            mixed = tap.reshape(groups, -1, 1, 1, depth) * factors
        else:
            left = _regrouped(tap, second.form.groups, groups)
            right = _regrouped(self.weights, self.form.groups, groups)
            middle = self.form.outputs // groups
            mixed = left.reshape(groups, -1, middle) @ right.reshape(groups, middle, -1)
        return np.asarray(mixed.reshape(outputs, height, width, -1))

    def _on_constant(self, pixel: Array) -> Array:
        """The sums, without the bias, for an image that has this one pixel everywhere."""
        groups = self.form.groups
        if not pixel.any():
            return np.zeros(self.form.outputs)
        sums = self.weights.sum((1, 2), np.float64).reshape(groups, -1, len(pixel) // groups)
        return np.asarray(sums @ pixel.reshape(groups, -1, 1)).reshape(-1)


def _regrouped(weights: Array, groups: int, fewer: int) -> Array:
    """The same layer in `fewer` groups, with zeros between those that it had."""
    if groups == fewer:
        return weights
    outputs, depth, joined = len(weights), weights.shape[-1], groups // fewer
    wide = np.zeros((*weights.shape[:-1], joined, depth), weights.dtype)
    rows = np.arange(outputs)
    wide[rows, ..., rows // (outputs // groups) % joined, :] = weights
    return wide.reshape(*weights.shape[:-1], -1)


def total(kernels: Sequence[Kernel], signs: Sequence[int], sizes: Shape) -> Kernel:
    form, places = summed([each.form for each in kernels], sizes)
    weights, bias = np.zeros(form.shape), np.zeros(form.outputs)
    for each, sign, (rows, columns) in zip(kernels, signs, places, strict=True):
        weights[:, rows, columns] += sign * _regrouped(each.weights, each.form.groups, form.groups)
        bias += sign * each.bias
    weight_terms = np.max([(each.row_sizes, each.weight_terms) for each in kernels], (0, 1))
    biases = np.abs([each.bias for each in kernels])
    # A bias that others cancel counts as a term. One that stays rounds the result as it did.
    cancelled = biases.sum(0) - np.abs(bias)
    bias_terms = np.max([cancelled / 2, *(each.bias_terms for each in kernels)], 0)
    return Kernel(form, weights, bias, weight_terms, bias_terms)
