"""How far apart two results are, and how far apart rounding alone may put them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from circlepass.graph import Array, Buffer, DType, Model
from circlepass.graph.copying import copy_model
from circlepass.runtime.inputs import Inputs

FLOAT32_TOLERANCE = 1e-4
FLOAT16_TOLERANCE = 2e-3
"""Where constants are float16, and so stand for their true values only to 3 digits."""

INNER_FLOOR = 4e-6
"""An inner tensor may differ by this much in any case, as 1 + erf(x) does far in its tail."""

_JITTERED_ELEMENTS = _SAMPLED_ELEMENTS = 1 << 16


class Error(NamedTuple):
    relative: float
    absolute: float

    def joined(self, other: Error) -> Error:
        return Error(max(self.relative, other.relative), max(self.absolute, other.absolute))


def tolerance_for(model: Model) -> float:
    has_half = any(v.dtype is DType.FLOAT16 for node in model.nodes() for v in node.inputs)
    return FLOAT16_TOLERANCE if has_half else FLOAT32_TOLERANCE


def error_between(old: Array, new: Array, typical: float, is_quantized: bool = False) -> Error:
    """Each element is judged by its own size plus the tensor's `typical` one.

    Integers must be equal, but for one step where they are quantized.
    """
    if old.shape != new.shape or (old.dtype != new.dtype and old.dtype.kind not in "OSU"):
        return Error(math.inf, math.inf)
    if np.array_equal(old, new):
        return Error(0.0, 0.0)
    if old.dtype.kind in "OSU":
        return Error(math.inf, math.inf)
    kind = np.complex128 if old.dtype.kind == "c" else np.float64
    a, b = old.astype(kind).reshape(-1), new.astype(kind).reshape(-1)
    with np.errstate(all="ignore"):
        gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
        gap[np.isnan(gap)] = math.inf
        if old.dtype.kind not in "fc":
            return Error(max(0.0, float(gap.max()) - is_quantized), float(gap.max()))
        size = np.where(np.isfinite(a), np.abs(a), 0)
        return Error(float((gap / (size + (typical or 1.0))).max()), float(gap.max()))


def typical_size(result: Array) -> float:
    """The mean magnitude, where outliers such as a mask's -1e9 count for little."""
    if result.dtype.kind not in "fc":
        return 0.0
    sizes = np.abs(result.reshape(-1)[:: result.size // _SAMPLED_ELEMENTS | 1]).astype(np.float64)
    sizes = np.sort(sizes[(sizes > 0) & (sizes < np.inf)])
    return float(np.minimum(sizes, 1000 * sizes[sizes.size // 4]).mean()) if sizes.size else 0.0


def is_informative(result: Array) -> bool:
    return result.size > 0 and (result.dtype.kind != "f" or bool(np.isfinite(result).any()))


def _nudged(array: Array, amount: float, rng: np.random.Generator) -> Array:
    return np.asarray(array * (1 + amount * rng.uniform(-1, 1, array.shape))).astype(array.dtype)


def jittered_inputs(inputs: Inputs, amount: float, rng: np.random.Generator) -> Inputs:
    """Whole numbers stay, since they may be masks or ids."""
    return {
        key: _nudged(array, amount, rng) if array.dtype.kind == "f" and (array % 1).any() else array
        for key, array in inputs.items()
    }


def jittered_model(model: Model, amount: float, rng: np.random.Generator) -> Model:
    """With its smaller weights moved by a fraction `amount`, as another rounding would."""
    model = copy_model(model)
    for graph in model.graphs:
        graph.changed = True
        for value in graph.values:
            small = value.dtype.is_float and (value.size or 0) <= _JITTERED_ELEMENTS
            array = value.array if small else None
            if array is not None and np.isfinite(array).all() and (array * 64 % 1).any():
                value.buffer = Buffer.of(_nudged(array, amount, rng))
    return model
