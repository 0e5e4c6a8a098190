"""Functions of one number, compared by what they compute.

No list of spellings can hold every approximation of erf. So a chain of elementwise operators and a
formula are both run in float64 on a dense grid, far into both tails, and at every point where a
step of the chain changes course.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from circlepass.analysis.algebra import NEAR
from circlepass.ir import Array
from circlepass.ops import compute

TOLERANCE = 2.5e-5
"""The tolerance is a share of the formula's size near 0. It admits constants such as 0.7071."""
HALF_TOLERANCE = 2.4e-4
"""This applies to float16 constants. The two GELUs differ by twice as much."""
_ROUNDING = 2e-6

_TAIL = np.geomspace(1e-6, 1e12, 217)
_CORE = np.linspace(-12, 12, 1921)
_GRID = np.sort(np.concatenate([_CORE, _TAIL, -_TAIL]))
_GLANCE = np.array([-7.3, -3.1, -2.2, -1.4, -0.8, -0.3, 0.4, 0.9, 1.6, 2.4, 3.3, 6.7])
_SCALES = np.geomspace(1 / 64, 64, 85)


class Instruction(NamedTuple):
    op: str
    options: tuple[tuple[str, Any], ...]
    operands: tuple[int | tuple[float], ...]
    """Each is an earlier result's number, 0 being the argument, or a constant in a tuple."""


Function: TypeAlias = tuple[Instruction, ...]


def _trace(function: Function, x: Array) -> list[Array]:
    """Every step's result, in the precision of `x`."""
    results = [x]
    for step in function:
        result = compute(step.op, dict(step.options), *_operands(step, results))
        results.append(result if result.dtype == bool else result.astype(x.dtype, copy=False))
    return results


def _operands(step: Instruction, results: list[Array]) -> list[Array]:
    return [results[each] if isinstance(each, int) else np.asarray(each) for each in step.operands]


def _run(function: Function, x: Array) -> Array:
    return _trace(function, x)[-1]


def _turning_points(function: Function) -> Array:
    """Where a step crosses zero or its operands cross: a spike between grid points lies there."""
    results, found = _trace(function, _GRID), []
    differences = [
        np.subtract(*_operands(step, results), dtype=float)
        for step in function
        if len(step.operands) == 2
    ]
    for y in (*results, *differences):
        y = np.broadcast_to(y, _GRID.shape).astype(float)
        (at,) = np.nonzero(y[:-1] * y[1:] < 0)
        found.append(_GRID[at] + (_GRID[at + 1] - _GRID[at]) * y[at] / (y[at] - y[at + 1]))
    points = np.concatenate(found)
    return np.asarray(points[np.isfinite(points)])


def _error(found: Array, formula: Function, x: Array) -> float:
    """The largest difference beyond float32's rounding, in units of the formula's size near 0."""
    wanted = _run(formula, x)
    unit = np.nanmax(
        np.abs(np.nan_to_num(_run(formula, np.linspace(-1, 1, 8)), posinf=0, neginf=0))
    )
    mirrored = np.fmin(np.abs(_run(formula, -x)), np.abs(x) * unit)
    excess = np.abs(found - wanted) - _ROUNDING * np.fmax(np.abs(wanted), mirrored)
    excess[(found == wanted) | (np.isnan(found) & np.isnan(wanted))] = 0
    return float(np.nan_to_num(excess / unit, nan=np.inf).max())


@lru_cache(maxsize=4096)
def distance(function: Function, formula: Function, scale: float = 1.0) -> float:
    """How far function(x) is from formula(scale * x). Exact only where it is small."""
    with np.errstate(all="ignore"):
        glance = _error(_run(function, _GLANCE / scale), formula, _GLANCE)
        if glance > HALF_TOLERANCE:
            return glance
        x = np.concatenate([_GRID / scale, _turning_points(function)])
        # A chain may round on purpose, as (x + 2**23) - 2**23 does, which float64 would not show.
        single = (_CORE / scale).astype(np.float32)
        return max(
            _error(_run(function, x), formula, x * scale),
            _error(_run(function, single), formula, single.astype(float) * scale),
        )


@lru_cache(maxsize=4096)
def best_scale(function: Function, formula: Function) -> float:
    """The s that brings formula(s * x) closest to function(x)."""
    with np.errstate(all="ignore"):
        wanted = _run(formula, _GLANCE)
        errors = np.abs(_run(function, _GLANCE / _SCALES[:, None]) - wanted).max(axis=1)
        start = _SCALES[np.argmin(np.nan_to_num(errors, nan=np.inf))]
        scale = _least_squares(lambda s: _run(function, _GLANCE / s) - wanted, start)
    halvings = round(float(np.log2(scale))) if 0 < scale < np.inf else 0
    return scale if abs(scale / 2.0**halvings - 1) > _ROUNDING else 2.0**halvings


@lru_cache(maxsize=1024)
def wrong_constant(function: Function, formula: Function) -> tuple[int, float, float] | None:
    """A step, its constant, and the constant that would make `function` the formula."""
    for number, step in enumerate(function):
        for place, operand in enumerate(step.operands):
            if isinstance(operand, tuple):
                needed = _needed(function, formula, number, place, operand[0])
                if needed is not None and abs(operand[0] - needed) <= NEAR * abs(needed):
                    return number, operand[0], needed
    return None


def _needed(
    function: Function, formula: Function, number: int, place: int, start: float
) -> float | None:
    def having(constant: float) -> Function:
        step = function[number]
        operands = (*step.operands[:place], (constant,), *step.operands[place + 1 :])
        return (*function[:number], step._replace(operands=operands), *function[number + 1 :])

    with np.errstate(all="ignore"):
        wanted = _run(formula, _GLANCE)
        needed = _least_squares(lambda c: _run(having(c), _GLANCE) - wanted, start)
    return needed if distance(having(needed), formula) <= HALF_TOLERANCE / 4 else None


def _least_squares(residual: Callable[[float], Array], start: float) -> float:
    """Gauss-Newton in one unknown."""
    guess = np.float64(start)
    for _ in range(8):
        here, nudge = residual(guess), 1e-6 * (abs(guess) or 1.0)
        slope = (residual(guess + nudge) - here) / nudge
        guess -= slope @ here / (slope @ slope)
    return float(guess) if np.isfinite(guess) and guess else start
