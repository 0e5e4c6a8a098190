"""All that a pass of one's own needs. docs/writing-a-pass.md shows how to use it."""

from circlepass.ir import Node, Value
from circlepass.match.expressions import (
    Expr,
    absolute,
    constant,
    erf,
    erfc,
    exp,
    factor,
    log,
    maximum,
    minimum,
    ops,
    relu,
    relu6,
    rsqrt,
    shared,
    sigmoid,
    sqrt,
    tanh,
    viewed,
)
from circlepass.match.matcher import fill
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
    "factor",
    "fill",
    "log",
    "maximum",
    "minimum",
    "ops",
    "relu",
    "relu6",
    "require",
    "rsqrt",
    "shared",
    "sigmoid",
    "sqrt",
    "tanh",
    "viewed",
]
