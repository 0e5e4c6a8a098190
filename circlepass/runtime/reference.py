"""Makes a model runnable in the TensorFlow Lite interpreter, without any of the passes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from circlepass.ir import Model, Node, Value
from circlepass.ir.copying import copy_model
from circlepass.ops import ERF, ERFC, Builder
from circlepass.ops.lowering import CIRCLE_LOWERINGS, Lowering, lower

_FAR = 10.0
"""erfc is 0 in float32 from here on."""
_SERIES_UP_TO = 0.5
_STEEP = 1e30


def runnable(model: Model, erf: Lowering | None = None, keep_circle: bool = False) -> Model:
    """Return `model` as TFLite, with Erf and Circle's own operators lowered to builtins."""
    if (model.format == "tflite" or keep_circle) and not has_erf(model):
        return model
    model = copy_model(model)
    errors = dict.fromkeys(ERF, erf or _erf) | dict.fromkeys(ERFC, erf or _erfc)
    lower(model, errors if keep_circle else CIRCLE_LOWERINGS | errors)
    model.spare, model.metadata = [], []
    if not keep_circle:
        model.format = "tflite"
    return model


def has_erf(model: Model) -> bool:
    return any(node.op in ERF or node.op in ERFC for node in model.nodes())


def _horner(op: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    total = op.MUL(x, coefficients[-1])
    for coefficient in coefficients[-2:0:-1]:
        total = op.MUL(op.ADD(total, coefficient), x)
    return op.ADD(total, coefficients[0])


@cache
def _tail_fit() -> np.polynomial.Polynomial:
    """erfc(a) / exp(-a²) / t, in t = 2 / (2 + a), where it is almost a straight line."""
    t = np.linspace(2 / (2 + _FAR), 1, 200)
    scaled = [math.erfc(a) * math.exp(a * a) for a in 2 / t - 2]
    return np.polynomial.Polynomial.fit(t, scaled / t, 10)


def _tail(op: Builder, x: Value) -> Value:
    """erfc(|x|)."""
    a = op.MINIMUM(op.ABS(x), _FAR)
    t = op.DIV(2, op.ADD(a, 2))
    offset, stretch = _tail_fit().mapparms()
    fitted = _horner(op, op.ADD(op.MUL(t, stretch), offset), np.real(_tail_fit().coef).tolist())
    return op.MUL(op.MUL(fitted, t), op.EXP(op.NEG(op.MUL(a, a))))


def _clip(op: Builder, x: Value, low: float, high: float) -> Value:
    return op.MAXIMUM(op.MINIMUM(x, high), low)


def _erfc(op: Builder, node: Node) -> Value:
    x = node.inputs[0]
    sign = _clip(op, op.MUL(x, _STEEP), -1, 1)
    return op.ADD(op.SUB(1, sign), op.MUL(sign, _tail(op, x)))


def _erf(op: Builder, node: Node) -> Value:
    """Lower erf. Near 0 it uses the series, since 1 - erfc would cancel there."""
    x = node.inputs[0]
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(7)]
    near = _clip(op, x, -_SERIES_UP_TO, _SERIES_UP_TO)
    series = op.MUL(_horner(op, op.MUL(near, near), terms), near)
    far = _clip(op, op.MUL(op.SUB(x, near), _STEEP), -1, 1)
    return op.ADD(op.MUL(series, op.SUB(1, op.ABS(far))), op.MUL(far, op.SUB(1, _tail(op, x))))
