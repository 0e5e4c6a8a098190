"""Short formulas, in operators that have integer kernels, which may fit a curve."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from circlepass.analysis.functions import Curve
from circlepass.ir import ACTIVATION, Activation, Array
from circlepass.ops import CLAMPS, compute

HUGE = 1e25
"""This stands for infinity, as the top quantized value does: x * RSQRT(x) is 0 at 0."""


@dataclass(frozen=True, eq=False)
class Formula:
    op: str
    operands: tuple[Formula | float, ...]
    options: dict[str, Any]

    def at(self, x: Array) -> Array:
        if self is X:
            return x
        numbers = (e.at(x) if isinstance(e, Formula) else np.asarray(e) for e in self.operands)
        return np.asarray(np.clip(compute(self.op, self.options, *numbers), -HUGE, HUGE))

    @cached_property
    def steps(self) -> set[Formula]:
        inner = (each.steps for each in self.operands if isinstance(each, Formula))
        return set() if self is X else {self}.union(*inner)


def _f(op: str, *operands: Formula | float, **options: Any) -> Formula:
    # Fewer digits than a fit has, so that the file does not depend on the machine.
    kept = (e if isinstance(e, Formula) else float(f"{e:.6g}") for e in operands)
    return Formula(op, tuple(kept), options)


X = _f("x")

_SQUARE, _RSQRT = _f("MUL", X, X), _f("RSQRT", X)
_BUILTINS = (
    X,
    *(_f(op, X) for op in ("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "ABS")),
    *(_f(op, X) for op in ("HARD_SWISH", "ELU", "LOGISTIC", "TANH", "EXP", "LOG")),
    *(_f("GELU", X, approximate=approximate) for approximate in (False, True)),
    _SQUARE,
    _RSQRT,
)
_CHAINS = (
    _f("MUL", X, _f("LOGISTIC", X)),
    _f("MUL", _f("MUL", X, 1 / 6), _f("ADD", X, 3, **{ACTIVATION: Activation.RELU6})),
    _f("ADD", _f("RELU", X), _f("ADD", _f("EXP", _f("MINIMUM", X, 0)), -1)),
    _f("MAXIMUM", X, _f("MUL", X, -1)),
    _f("MUL", _SQUARE, X),
    _f("MUL", _SQUARE, _SQUARE),
    _f("MUL", _RSQRT, X),
    _f("MUL", _RSQRT, _RSQRT),
)


def formulas(curve: Curve, most: float) -> list[Formula]:
    """Return candidates of at most `most` operators, plainest first. Many will be far off."""
    found = [*_BUILTINS, *_CHAINS]
    with np.errstate(all="ignore"):
        for fewest, fit in ((1, _lines), (2, _scaled), (3, _gates)):
            if fewest <= most:
                found += fit(curve)
    return [each for each in found if len(each.steps) <= most]


@lru_cache(32)
def sampled_formulas(curve: Curve, most: float) -> list[tuple[Formula, Array]]:
    """The candidates, with their results at the samples. An unrolled loop repeats its curves."""
    return [
        (each, np.clip(each.at(curve.x), *curve.result.range)) for each in formulas(curve, most)
    ]


def _inside(curve: Curve) -> Array:
    """Return a mask of the samples at which the result is not clamped."""
    return np.asarray((curve.y > curve.y.min()) & (curve.y < curve.y.max()))


def _line(x: Array, y: Array) -> tuple[float, float] | None:
    x, y = x[np.abs(x) < HUGE], y[np.abs(x) < HUGE]
    if x.size < 2 or not x.var() > 0:
        return None
    slope = ((x - x.mean()) * y).mean() / x.var()
    return float(slope), float(y.mean() - slope * x.mean())


def _lines(curve: Curve) -> Iterator[Formula]:
    """Fit straight lines, also with a bend at 0 or a clamp at either end."""
    x, y = curve.x[_inside(curve)], curve.y[_inside(curve)]
    if (x < 0).any():
        alpha = float(np.float32(f"{(x * y)[x < 0].sum() / (x * x)[x < 0].sum():.6g}"))
        yield _f("LEAKY_RELU", X, alpha=alpha)
        yield _f("MAXIMUM", X, _f("MUL", X, alpha))
    is_flat = np.ptp(curve.y) < curve.result.scale / 8
    slope, shift = (not is_flat and _line(x, y)) or (0, float(curve.y.mean()))
    product = _f("MUL", X, slope)
    lines = (product, _f("ADD", X, shift), _f("SUB", shift, X), _f("ADD", product, shift))
    for line in lines:
        yield from (Formula(line.op, line.operands, {ACTIVATION: each}) for each in (0, *CLAMPS))
    for line in (X, *lines):
        raised = _f("MAXIMUM", line, curve.y.min())
        yield from (raised, *(_f("MINIMUM", each, curve.y.max()) for each in (line, raised)))


def _scaled(curve: Curve) -> Iterator[Formula]:
    inside = _inside(curve)
    for base in (*_BUILTINS[1:], *_CHAINS):
        if line := _line(base.at(curve.x[inside]), curve.y[inside]):
            product = _f("MUL", base, line[0])
            yield from (product, _f("ADD", base, line[1]), _f("ADD", product, line[1]))


def _gates(curve: Curve) -> Iterator[Formula]:
    """Fit x * sigmoid(a polynomial), which GELU, Mish and their kin nearly are."""
    if not (np.abs(curve.y) <= 1.1 * np.abs(curve.x) + 0.1).all():
        return
    if fit := _gate(curve, 1):
        yield _gated(_f("MUL", X, fit[0]))
    if fit := _gate(curve, 1, 0):
        yield _gated(_f("ADD", _f("MUL", X, fit[0]), fit[1]))
    if fit := _gate(curve, 1, 3):
        yield _gated(_f("MUL", X, _f("ADD", _f("MUL", _SQUARE, fit[1]), fit[0])))


def _gated(logit: Formula) -> Formula:
    return _f("MUL", X, _f("LOGISTIC", logit))


def _gate(curve: Curve, *powers: int) -> list[float]:
    """The coefficients of these powers, by Gauss and Newton's method."""
    inside = curve.y < curve.result.range[1]
    x, y, weights = curve.x[inside], curve.y[inside], np.sqrt(curve.weights.sum(0)[inside])
    basis, fit = x[:, None] ** np.array(powers), 1.5 * np.equal(powers, 1)
    for _ in range(8):
        gate = 1 / (1 + np.exp(-basis @ fit))
        slopes = basis * (weights * x * gate * (1 - gate))[:, None]
        if not (slopes.size and np.isfinite(slopes).all()):
            return []
        fit = fit + np.linalg.lstsq(slopes, weights * (y - x * gate), rcond=1e-9)[0]
    return list(fit) if np.isfinite(fit).all() else []
