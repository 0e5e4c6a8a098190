"""The language of patterns: `0.5 * x * (1 + erf(x / sqrt(2)))`, `ops.RELU(ops.CONV_2D)`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from circlepass.graph import Value
from circlepass.graph.elementwise import compute
from circlepass.graph.operators import ERF, ERFC

Term: TypeAlias = "Expr | float"


class Expr:
    """Arithmetic on expressions matches however the graph orders, groups or distributes it."""

    def __add__(self, other: Term) -> Expr:
        return _formula("ADD", self, other)

    def __radd__(self, other: Term) -> Expr:
        return _formula("ADD", other, self)

    def __sub__(self, other: Term) -> Expr:
        return _formula("SUB", self, other)

    def __rsub__(self, other: Term) -> Expr:
        return _formula("SUB", other, self)

    def __mul__(self, other: Term) -> Expr:
        return _formula("MUL", self, other)

    def __rmul__(self, other: Term) -> Expr:
        return _formula("MUL", other, self)

    def __truediv__(self, other: Term) -> Expr:
        return _formula("DIV", self, other)

    def __rtruediv__(self, other: Term) -> Expr:
        return _formula("DIV", other, self)

    def __pow__(self, other: Term) -> Expr:
        return _formula("POW", self, other)

    def __neg__(self) -> Expr:
        return _formula("NEG", self)

    def __or__(self, other: Term) -> Expr:
        """Either of two patterns."""
        return Either((self, expression(other)))

    def walk(self) -> Iterator[Expr]:
        yield self


@dataclass(frozen=True)
class Var(Expr):
    """Any value that passes `test`. A name that is used twice must bind the same value."""

    name: str | None = None
    test: Callable[[Value], bool] | None = None


@dataclass(frozen=True)
class Number(Expr):
    """A constant that is filled with this number."""

    value: float


@dataclass(frozen=True)
class Either(Expr):
    choices: tuple[Expr, ...]

    def walk(self) -> Iterator[Expr]:
        yield self
        for choice in self.choices:
            yield from choice.walk()


@dataclass(frozen=True)
class Call(Expr):
    """The result of an operator. Until it is called, with any inputs and options."""

    ops: tuple[str, ...]
    args: tuple[Expr, ...] | None = None
    options: tuple[tuple[str, Any], ...] = ()
    name: str | None = None
    is_formula: bool = False
    """Stands for its mathematics, not for this very operator."""

    def __call__(self, *args: Term, **options: Any) -> Call:
        """With these inputs and options. Other options must be unset, unless it is `named`."""
        return replace(self, args=tuple(map(expression, args)), options=tuple(options.items()))

    def named(self, name: str) -> Call:
        """Bind the node to `name`. The rule then answers for the node's other options."""
        return replace(self, name=name, is_formula=False)

    def walk(self) -> Iterator[Expr]:
        yield self
        for arg in self.args or ():
            yield from arg.walk()


class _Operators:
    """`ops.TANH(x)`, `ops.SOFTMAX(x, beta=1.0)`, `ops("CUSTOM:Erf", "CUSTOM:FlexErf")(x)`."""

    def __getattr__(self, op: str) -> Call:
        if not op.isupper():
            raise AttributeError(op)
        return Call((op,))

    def __call__(self, *names: str) -> Call:
        return Call(names)


ops = _Operators()
anything = Var()


def constant(variable: Expr = anything) -> Var:
    """The same variable, for dense constants only."""
    if not isinstance(variable, Var):
        raise TypeError("constant() takes one of the pattern's parameters")
    return replace(variable, test=lambda value: value.is_const)


def expression(term: Term) -> Expr:
    return term if isinstance(term, Expr) else Number(float(term))


def _formula(op: str, *args: Term) -> Expr:
    return Call((op,), tuple(map(expression, args)), is_formula=True)


def _function(*names: str) -> Callable[..., Expr]:
    def apply(*args: Term) -> Expr:
        terms = tuple(map(expression, args))
        return Call(names, terms, is_formula=True)

    return apply


def folded(expr: Expr) -> Expr:
    """With every formula of numbers alone, such as sqrt(2), worked out."""
    if isinstance(expr, Either):
        return Either(tuple(map(folded, expr.choices)))
    if not isinstance(expr, Call) or expr.args is None:
        return expr
    args = tuple(map(folded, expr.args))
    numbers = [np.asarray(arg.value) for arg in args if isinstance(arg, Number)]
    if expr.is_formula and len(numbers) == len(args):
        return Number(float(compute(expr.ops[0], {}, *numbers)))
    return replace(expr, args=args)


absolute = _function("ABS")
erf = _function(*sorted(ERF))
erfc = _function(*sorted(ERFC))
exp = _function("EXP")
log = _function("LOG")
maximum = _function("MAXIMUM")
minimum = _function("MINIMUM")
relu = _function("RELU")
relu6 = _function("RELU6")
rsqrt = _function("RSQRT")
sigmoid = _function("LOGISTIC")
sqrt = _function("SQRT")
tanh = _function("TANH")
