"""Rounds weights so that a layer's results move least, not the weights themselves.

Each weight takes up the errors of those that were rounded before it, as far as their inputs are
correlated (GPTQ). What is left of the errors on average goes into the bias.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from circlepass.ir import Array

_DAMPING, _DAMPING_FOR_FEW = 0.01, 0.4
"""How far correlations are doubted: always, and for each term per patch that was seen."""
_QUIETEST = 0.15
"""Of the usual power of the inputs: what each is taken to have besides its own."""
_PANEL = 64
"""So many columns are rounded between two large products."""
_MOST_TERMS = 8192
"""The correlations of more would take too much memory, so such weights are rounded plainly."""
_CLIPS = {8: (1.0,), 4: (1.0, 0.92, 0.84, 0.76, 0.68, 0.58, 0.48)}
"""The shares of the largest weight that a scale is tried for."""
_SMALLEST_SHARE = 1e-5
"""Of a layer's largest scale. Kernels reject a multiplier that is much smaller."""
_CHUNK = 1 << 18


class Grid(NamedTuple):
    """The numbers that weights can be."""

    bits: int
    block: int = 0
    """So many neighbours share a scale. With 0 all the terms of a result do."""
    has_one_scale: bool = False

    @property
    def limits(self) -> tuple[int, int]:
        """8-bit kernels rule out -128."""
        return (-8, 7) if self.bits == 4 else (-127, 127)


@dataclass(frozen=True)
class Rounded:
    values: Array
    """Quantized values or floats, in the shape of the matrix."""
    scales: Array | None = None
    """As [groups, results, blocks]."""
    correction: Array | None = None
    """To be added to the bias."""
    error: float = 0.0
    """The expected sum of the squared errors of the results."""


class Rounder:
    """Rounds one matrix of [groups, results, terms] to any number of grids."""

    def __init__(
        self,
        matrix: Array,
        patches: Array | None = None,
        corrects_bias: bool = False,
        least_scales: Array | float = 0.0,
    ) -> None:
        """`patches` are inputs that it met, as [groups, count, terms]."""
        self._matrix, self._least = matrix, least_scales
        self._mean: Array | None = None
        self._factor: Array | None = None
        self._powers = np.ones((len(matrix), 1, matrix.shape[2]), np.float32)
        if patches is None or patches.shape[1] < 2:
            return
        if corrects_bias:
            self._mean = patches.mean(1, keepdims=True, dtype=np.float64).astype(np.float32)
            patches = patches - self._mean
        count, terms = patches.shape[1:]
        powers = np.einsum("gnt,gnt->gt", patches, patches)[:, None] / np.float32(count)
        # An input that the samples left at 0 may yet come alive.
        floor = (
            _QUIETEST * np.sqrt(powers).mean(2, keepdims=True) ** 2 + 1e-6 * powers.mean() + 1e-30
        )
        self._powers = powers + floor
        if terms <= _MOST_TERMS:
            self._order = np.argsort(powers.sum((0, 1)), kind="stable")
            self._factor = _factor(patches[:, :, self._order], self._powers[:, :, self._order])

    def rounded(self, grid: Grid) -> Rounded:
        if grid.bits >= 16:
            values = self._matrix.astype(np.float16 if grid.bits == 16 else np.float32, copy=False)
            return Rounded(values, error=self._plain_error(self._matrix - values))
        scales = self._scales(grid)
        steps = scales.repeat(grid.block, 2) if grid.block else scales
        if self._factor is None:
            values = np.clip(np.rint(self._matrix / steps), *grid.limits).astype(np.int8)
            errors = self._matrix - values * steps
            error = self._plain_error(errors)
        else:
            values, error = self._compensated(self._factor, steps, grid)
            errors = self._matrix - values * steps
        correction = None if self._mean is None else (errors * self._mean).sum(2).reshape(-1)
        return Rounded(values, scales, correction, error)

    def _plain_error(self, errors: Array) -> float:
        return float((np.einsum("grt,grt->gt", errors, errors) * self._powers[:, 0]).sum())

    def _scales(self, grid: Grid) -> Array:
        groups, results, terms = self._matrix.shape
        size = grid.block or terms
        blocks = self._matrix.reshape(groups, results, -1, size)
        low, high = grid.limits
        widest = np.maximum(blocks.max(3) / high, blocks.min(3) / low)
        least = np.maximum(self._least, _SMALLEST_SHARE * widest.max() or 1e-9)
        if grid.has_one_scale:
            return np.full(widest.shape, max(widest.max(), least.max()), np.float32)
        tried = [np.maximum(widest * clip, least).astype(np.float32) for clip in _CLIPS[grid.bits]]
        scales = np.stack([*map(_as_bfloat16, tried)] if grid.block else tried)
        if len(scales) == 1:
            return np.asarray(scales[0])
        powers, errors = self._powers.reshape(groups, -1, size), np.empty_like(scales)
        rows = max(_CHUNK // (groups * terms), 1)
        for start in range(0, results, rows):
            part = slice(start, start + rows)
            for scale, error in zip(scales[:, :, part], errors[:, :, part], strict=True):
                gaps = blocks[:, part] / scale[..., None]
                gaps -= np.clip(np.rint(gaps), low, high)
                error[...] = np.einsum("grbt,gbt->grb", gaps * gaps, powers) * scale**2
        return np.asarray(np.take_along_axis(scales, errors.argmin(0)[None], 0)[0])

    def _compensated(self, factor: Array, steps: Array, grid: Grid) -> tuple[Array, float]:
        """With correlations L L', the error is |E L|². Column j of E L holds no error from
        before j, so going backwards, each column of weights can bring its own nearest to 0."""
        steps = np.broadcast_to(steps, self._matrix.shape)
        weights, steps = (
            np.ascontiguousarray(each.swapaxes(1, 2)[:, self._order])
            for each in (self._matrix, steps)
        )
        diagonal = np.diagonal(factor, axis1=1, axis2=2)[..., None]
        values, errors = np.empty(weights.shape, np.int8), np.empty_like(weights)
        total, (low, high) = 0.0, grid.limits
        for end in range(weights.shape[1], 0, -_PANEL):
            start = max(end - _PANEL, 0)
            owed = factor[:, end:, start:end].swapaxes(1, 2) @ errors[:, end:]
            for j in range(end - 1, start - 1, -1):
                owed[:, j - start] += (factor[:, None, j + 1 : end, j] @ errors[:, j + 1 : end])[
                    :, 0
                ]
                wanted = (weights[:, j] + owed[:, j - start] / diagonal[:, j]) / steps[:, j]
                values[:, j] = np.minimum(np.maximum(np.rint(wanted), low), high)
                errors[:, j] = weights[:, j] - values[:, j] * steps[:, j]
            left = owed + errors[:, start:end] * diagonal[:, start:end]
            total += float(np.square(left, dtype=np.float64).sum())
        return values[:, np.argsort(self._order)].swapaxes(1, 2), total


def _factor(patches: Array, powers: Array) -> Array:
    """The lower Cholesky factor of the damped second moments of `patches`."""
    count, terms = patches.shape[1:]
    sizes = np.sqrt(powers)
    patches /= sizes * np.float32(np.sqrt(count))
    moments = patches.swapaxes(1, 2) @ patches
    damping = _DAMPING + _DAMPING_FOR_FEW * terms / count
    moments /= np.float32(1 + damping)
    moments[:, np.arange(terms), np.arange(terms)] = 1
    # NumPy's own factoring would work on two copies in float64.
    for start in range(0, terms, 4 * _PANEL):
        end = start + 4 * _PANEL
        done = moments[:, start:, :start]
        panel = moments[:, start:, start:end] - done @ done[:, : 4 * _PANEL].swapaxes(1, 2)
        corner = np.linalg.cholesky(panel[:, : 4 * _PANEL])
        moments[:, start:end, start:end], moments[:, start:end, end:] = corner, 0
        if end < terms:
            moments[:, end:, start:end] = panel[:, 4 * _PANEL :] @ np.linalg.inv(corner).swapaxes(
                1, 2
            )
    moments *= sizes.swapaxes(1, 2)
    return np.asarray(moments)


def _as_bfloat16(scales: Array) -> Array:
    """The file holds a block's scale as float16, and XNNPACK as bfloat16. Both must be exact."""
    bits = np.clip(scales, 2.0**-24, 2.0**15).astype(np.float32).view(np.uint32)
    short = ((bits + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)
    return short.astype(np.float16).astype(np.float32)
