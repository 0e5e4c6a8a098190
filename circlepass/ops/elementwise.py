"""What the elementwise operators compute on floats, in numpy."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from circlepass.ir import ACTIVATION
from circlepass.ir.dtypes import Array
from circlepass.ops.kinds import CLAMPS, ERF, ERFC

GELU_SLOPE = math.sqrt(2 / math.pi)
GELU_BEND = 0.044715
"""The constants of GELU's approximation by tanh."""


def _each(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.vectorize(function, otypes=[np.float64])(x)


_erfc = _each(math.erfc)


def _gelu(x: Array, approximate: bool) -> Any:
    if approximate:
        return 0.5 * x * (1 + np.tanh(GELU_SLOPE * (x + GELU_BEND * x**3)))
    return 0.5 * x * _erfc(-x / math.sqrt(2))


_PLAIN: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(ERF, _each(math.erf)),
    **dict.fromkeys(ERFC, _erfc),
    "ABS": np.abs,
    "ADD": np.add,
    "ATAN2": np.arctan2,
    "CEIL": np.ceil,
    "COS": np.cos,
    "DIV": np.divide,
    "ELU": lambda x: np.where(x < 0, np.expm1(x), x),
    "EQUAL": np.equal,
    "EXP": np.exp,
    "FLOOR": np.floor,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "LOG": np.log,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_NOT": np.logical_not,
    "LOGICAL_OR": np.logical_or,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "MUL": np.multiply,
    "NEG": np.negative,
    "NOT_EQUAL": np.not_equal,
    "POW": np.power,
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "RELU_0_TO_1": lambda x: np.clip(x, 0, 1),
    "RELU_N1_TO_1": lambda x: np.clip(x, -1, 1),
    "ROUND": np.rint,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "SELECT_V2": np.where,
    "SIGN": np.sign,
    "SIN": np.sin,
    "SQRT": np.sqrt,
    "SQUARE": np.square,
    "SQUARED_DIFFERENCE": lambda a, b: np.square(a - b),
    "SUB": np.subtract,
    "TANH": np.tanh,
}

_WITH_OPTION: dict[str, tuple[str, Callable[[Array, Any], Any]]] = {
    "GELU": ("approximate", _gelu),
    "LEAKY_RELU": ("alpha", lambda x, alpha: np.where(x < 0, alpha * x, x)),
}

ELEMENTWISE = frozenset(_PLAIN) | frozenset(_WITH_OPTION)


def compute(op: str, options: Mapping[str, Any], *operands: Array) -> Array:
    """One of ELEMENTWISE, then its fused activation, which must be none or one of CLAMPS."""
    with np.errstate(all="ignore"):
        if op in _WITH_OPTION:
            option, function = _WITH_OPTION[op]
            result = function(operands[0], options.get(option, 0))
        else:
            result = _PLAIN[op](*operands)
    if options.get(ACTIVATION):
        result = np.clip(result, *CLAMPS[options[ACTIVATION]])
    return np.asarray(result)
