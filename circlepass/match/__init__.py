"""Finds things in a graph: by structure, as polynomials, and by the function that they compute."""

from circlepass.match.algebra import Polynomial, expand, is_close
from circlepass.match.expressions import (
    Expr,
    absolute,
    anything,
    constant,
    erf,
    erfc,
    exp,
    log,
    maximum,
    minimum,
    ops,
    relu,
    relu6,
    rsqrt,
    sigmoid,
    sqrt,
    tanh,
)
from circlepass.match.matcher import fill

__all__ = [
    "Expr",
    "Polynomial",
    "absolute",
    "anything",
    "constant",
    "erf",
    "erfc",
    "exp",
    "expand",
    "fill",
    "is_close",
    "log",
    "maximum",
    "minimum",
    "ops",
    "relu",
    "relu6",
    "rsqrt",
    "sigmoid",
    "sqrt",
    "tanh",
]
