"""All that a pass of one's own needs. docs/writing-a-pass.md shows how to use it."""

from circlepass.graph import Node, Value
from circlepass.match import (
    Expr,
    absolute,
    constant,
    erf,
    erfc,
    exp,
    fill,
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
from circlepass.rewrite import Patch, Pattern, require

__all__ = [
    "Expr",
    "Node",
    "Patch",
    "Pattern",
    "Value",
    "absolute",
    "constant",
    "erf",
    "erfc",
    "exp",
    "fill",
    "log",
    "maximum",
    "minimum",
    "ops",
    "relu",
    "relu6",
    "require",
    "rsqrt",
    "sigmoid",
    "sqrt",
    "tanh",
]
