"""The language of patterns: `0.5 * x * (1 + erf(x / sqrt(2)))`, `ops.RELU(ops.CONV_2D)`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from circlepass.analysis import algebra
from circlepass.analysis.algebra import Polynomial
from circlepass.ir import Activation, DType, Node, Value
from circlepass.ops import COMMUTATIVE, ERF, ERFC, VIEWS, compute
from circlepass.wording import unknown

Term: TypeAlias = "Expr | float"

_FACTS = "dtype", "ints", "is_const", "rank", "scalar", "shape", "size"
_MAX_VIEWS = 8


class Expr:
    """Arithmetic on expressions matches however the graph orders, groups or distributes it."""

    args: tuple[Expr, ...] | None = None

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
        """Match either of two patterns."""
        return Either((self, expression(other)))

    def where(
        self, test: Callable[[Value], object] | None = None, reason: str | None = None, **facts: Any
    ) -> Expr:
        """Match only a value that passes `test` and has these facts. With a `reason`, any other is
        a near miss."""
        tests = [*filter(None, [test]), *(_fact(name, wanted) for name, wanted in facts.items())]
        return Tested((self,), lambda value: all(each(value) for each in tests), reason)

    def walk(self) -> Iterator[Expr]:
        yield self
        for part in self.args or ():
            yield from part.walk()

    def admits(self, value: Value) -> bool:
        """A quick look at the operators alone, which spares most values the search."""
        return True

    @property
    def is_arithmetic(self) -> bool:
        return False


@dataclass(frozen=True)
class Var(Expr):
    """Any value. A name that is used twice must bind the same value."""

    name: str | None = None


@dataclass(frozen=True)
class Factor(Expr):
    """The product of all constants, of any shape, by which the graph multiplies a term."""

    name: str | None


@dataclass(frozen=True)
class Number(Expr):
    """A constant that is filled with this number."""

    value: float

    def admits(self, value: Value) -> bool:
        return value.is_const


@dataclass(frozen=True)
class Either(Expr):
    args: tuple[Expr, ...] = field()

    def admits(self, value: Value) -> bool:
        return any(each.admits(value) for each in self.args)


@dataclass(frozen=True)
class Around(Expr):
    """A wrapper that adds a condition to one expression."""

    args: tuple[Expr] = field()

    def admits(self, value: Value) -> bool:
        return self.args[0].admits(value)


@dataclass(frozen=True)
class Tested(Around):
    test: Callable[[Value], object]
    reason: str | None = None

    def admits(self, value: Value) -> bool:
        return value.is_const if self.test is _is_const else self.args[0].admits(value)


@dataclass(frozen=True)
class Shared(Around):
    pass


@dataclass(frozen=True)
class Viewed(Around):
    def admits(self, value: Value) -> bool:
        return any(map(self.args[0].admits, behind_views(value)))


def behind_views(value: Value) -> list[Value]:
    """`value`, and each value of which it is a view, from the nearest."""
    found = [value]
    while len(found) <= _MAX_VIEWS and (view := found[-1].made_by(*VIEWS)):
        found.append(view.inputs[0])
    return found


@dataclass(frozen=True)
class Call(Expr):
    """The result of an operator. Until it is called, it matches any inputs and options."""

    ops: tuple[str, ...]
    args: tuple[Expr, ...] | None = None
    options: tuple[tuple[str, Any], ...] = ()
    name: str | None = None
    is_formula: bool = False
    """The call stands for its mathematics, not for this very operator."""
    is_open: bool = False
    """It may have further inputs and options."""
    result: int | None = None

    __iter__ = None  # Python would otherwise count through the results without end.

    def __call__(self, *args: Term | EllipsisType, **options: Any) -> Call:
        """Match these inputs and options. Other options must be unset, unless it is `named` or the
        last argument is `...`."""
        terms = tuple(expression(each) for each in args if each is not ...)
        if len(terms) + (args[-1:] == (...,)) < len(args):
            raise TypeError("only the last input may be ...")
        is_open = len(terms) < len(args)
        return replace(self, args=terms, options=tuple(options.items()), is_open=is_open)

    def __getitem__(self, result: int) -> Call:
        """Select one of several results."""
        return replace(self, result=result)

    def named(self, name: str) -> Call:
        """Bind the node to `name`. The rule then answers for the node's other options."""
        return replace(self, name=name, is_formula=False)

    def admits(self, value: Value) -> bool:
        node = value.producer
        if node is None:
            return False
        if self.is_arithmetic:
            if node.op not in algebra.ARITHMETIC:
                return False
            near = algebra.reach(value, self.most_nodes)
            return all(any(map(atom.admits, near)) for atom in self._computed_atoms)
        if self.is_relu:
            return node.op in ("MAXIMUM", "RELU") or node.activation == Activation.RELU
        if node.op not in self.ops:
            return False
        for inputs in orders(node):
            for part, each in zip(self.args or (), inputs, strict=False):
                if not part.admits(each):
                    break
            else:
                return True
        return False

    @cached_property
    def is_relu(self) -> bool:
        return self.is_formula and self.ops == ("RELU",)

    @cached_property
    def is_arithmetic(self) -> bool:
        if not self.is_formula or not self.args:
            return False
        last = self.args[-1]
        return algebra.is_polynomial(self.ops[0], last.value if isinstance(last, Number) else None)

    @cached_property
    def polynomial(self) -> Polynomial[Expr]:
        return algebra.combine(self.ops[0], [_polynomial(each) for each in self.args or ()])

    @cached_property
    def atoms(self) -> list[Expr]:
        return [part for part in dict.fromkeys(self.walk()) if part in self.polynomial.atoms]

    @cached_property
    def most_nodes(self) -> int:
        """How many operators the graph may spend on this arithmetic."""
        return 2 * sum(part.is_arithmetic for part in self.walk()) + 1

    @cached_property
    def _computed_atoms(self) -> list[Expr]:
        return [each for each in reversed(self.atoms) if not isinstance(each, Var | Factor)]


def _polynomial(expr: Expr) -> Polynomial[Expr]:
    if isinstance(expr, Number):
        return Polynomial.number(expr.value)
    return (
        expr.polynomial if isinstance(expr, Call) and expr.is_arithmetic else Polynomial.atom(expr)
    )


def orders(node: Node) -> list[list[Value]]:
    """Its inputs, and those swapped where the operator allows it."""
    inputs = node.inputs
    may_swap = node.op in COMMUTATIVE and inputs[0] is not inputs[-1]
    return [inputs, inputs[::-1]] if may_swap else [inputs]


def _fact(name: str, wanted: Any) -> Callable[[Value], bool]:
    if name not in _FACTS:
        raise TypeError(unknown("condition", name, _FACTS))
    if name == "dtype" and isinstance(wanted, str):
        types = {each.name.lower(): each for each in DType}
        if wanted.lower() not in types:
            raise TypeError(unknown("type", wanted, types))
        wanted = types[wanted.lower()]
    wanted = tuple(wanted) if isinstance(wanted, list) else wanted
    return lambda value: bool(getattr(value, name) == wanted)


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


def constant(variable: Expr = anything) -> Expr:
    """The same variable, for dense constants only."""
    return Tested((_parameter(variable, "constant"),), _is_const)


def factor(variable: Expr) -> Expr:
    """Whatever constants a term is multiplied or divided by, merged into one."""
    return Factor(_parameter(variable, "factor").name)


def viewed(expr: Expr) -> Expr:
    """`expr`, as it is or behind RESHAPE, SQUEEZE and EXPAND_DIMS."""
    return Viewed((expr,))


def shared(expr: Expr) -> Expr:
    """`expr`, which other operators may read too. It lives on for them."""
    return Shared((expr,))


def _is_const(value: Value) -> bool:
    return value.is_const


def _parameter(variable: Expr, function: str) -> Var:
    if not isinstance(variable, Var):
        raise TypeError(f"{function}() takes one of the pattern's parameters")
    return variable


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
    """Fold formulas of numbers alone, such as sqrt(2). Lift each choice between polynomials out of
    the arithmetic around it, which the graph may group another way."""
    if not isinstance(expr, Call | Either | Around) or expr.args is None:
        return expr
    args: Any = tuple(map(folded, expr.args))
    numbers = [np.asarray(arg.value) for arg in args if isinstance(arg, Number)]
    if isinstance(expr, Call) and expr.is_formula and len(numbers) == len(args):
        return Number(float(compute(expr.ops[0], {}, *numbers)))
    expr = replace(expr, args=args)
    choices = [each.args if _chooses_arithmetic(each) else [each] for each in args]
    if expr.is_arithmetic and max(map(len, choices)) > 1:
        return Either(tuple(folded(replace(expr, args=each)) for each in product(*choices)))
    return expr


def _chooses_arithmetic(expr: Expr) -> bool:
    return isinstance(expr, Either) and any(
        each.is_arithmetic or _chooses_arithmetic(each) for each in expr.args
    )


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
