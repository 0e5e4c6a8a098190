"""Matches an expression against the graph, with backtracking."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice, permutations
from typing import Any

from circlepass.graph import ACTIVATION, Node, Value
from circlepass.graph.operators import COMMUTATIVE, OPTION_DEFAULTS
from circlepass.match import algebra
from circlepass.match.algebra import Polynomial
from circlepass.match.expressions import Call, Either, Expr, Number, Term, Var, expression, folded

_MAX_CUTS = 200


@dataclass(frozen=True)
class Match:
    """What the names are bound to: Values, and Nodes for `named` operators."""

    bound: Mapping[str, Any] = field(default_factory=dict)
    lenient: bool = False
    """Whether one wrong constant is let through, to be told in `flaw`."""
    flaw: tuple[float, float] | None = None
    """The constant that was found, and the one that the pattern needs."""
    half_precision: bool = False

    def bind(self, name: str | None, item: Value | Node) -> Iterator[Match]:
        if name is None or self.bound.get(name) is item:
            yield self
        elif name not in self.bound:
            yield replace(self, bound={**self.bound, name: item})

    def compare(self, found: float, wanted: float) -> Match | None:
        if algebra.is_close(found, wanted, self.half_precision):
            return self
        is_near = (
            self.lenient and self.flaw is None and abs(found - wanted) <= algebra.NEAR * abs(wanted)
        )
        return replace(self, flaw=(found, wanted)) if is_near else None


def matches(expr: Expr, value: Value, match: Match) -> Iterator[Match]:
    if isinstance(expr, Var):
        if expr.test is None or expr.test(value):
            yield from match.bind(expr.name, value)
    elif isinstance(expr, Number):
        number = value.scalar
        if number is not None and (close := _noting([value], match).compare(number, expr.value)):
            yield close
    elif isinstance(expr, Either):
        for choice in expr.choices:
            yield from matches(choice, value, match)
    elif isinstance(expr, Call) and value.producer is not None:
        if is_arithmetic(expr):
            yield from _algebraic(expr, value, match)
        elif value.producer.op in expr.ops:
            yield from _structural(expr, value.producer, match)


def _each(exprs: Sequence[Expr], values: Sequence[Value], match: Match) -> Iterator[Match]:
    if not exprs:
        yield match
        return
    for partial in matches(exprs[0], values[0], match):
        yield from _each(exprs[1:], values[1:], partial)


def _orders(values: Sequence[Value], commutative: bool) -> list[Sequence[Value]]:
    return [values, values[::-1]] if commutative and values[0] is not values[-1] else [values]


def _structural(call: Call, node: Node, match: Match) -> Iterator[Match]:
    if call.args is None:
        yield from match.bind(call.name, node)
        return
    wanted = dict(call.options)
    if call.name is None:
        # The engine looks after the activation. The rest change nothing in float.
        for option in node.options.keys() - wanted.keys() - {ACTIVATION, "pot_scale_int16"}:
            wanted[option] = 1.0 if option == "beta" else OPTION_DEFAULTS.get(option, 0)
    if any(node.option(option) != setting for option, setting in wanted.items()):
        return
    if any(node.inputs[len(call.args) :]):
        return
    inputs = [node.input(position) for position in range(len(call.args))]
    for named in match.bind(call.name, node):
        for values in _orders(inputs, node.op in COMMUTATIVE):
            yield from _each(call.args, values, named)


def is_arithmetic(expr: Expr) -> bool:
    if not isinstance(expr, Call) or not expr.is_formula or not expr.args:
        return False
    last = expr.args[-1]
    return algebra.is_polynomial(expr.ops[0], last.value if isinstance(last, Number) else None)


@lru_cache(maxsize=1024)
def _polynomial(expr: Expr) -> Polynomial[Expr]:
    if isinstance(expr, Number):
        return Polynomial.number(expr.value)
    if isinstance(expr, Call) and is_arithmetic(expr):
        return algebra.combine(expr.ops[0], [_polynomial(arg) for arg in expr.args or ()])
    return Polynomial.atom(expr)


def _algebraic(expr: Expr, value: Value, match: Match) -> Iterator[Match]:
    wanted = _polynomial(expr)
    atoms = [part for part in dict.fromkeys(expr.walk()) if part in wanted.atoms]
    max_nodes = 2 * sum(map(is_arithmetic, expr.walk())) + 1
    for cut in islice(algebra.cuts(value, len(atoms), max_nodes), _MAX_CUTS):
        found = algebra.expand(value, cut.__contains__)
        if found is None or len(found.terms) != len(wanted.terms):
            continue
        noted = _noting(_constants_above(value, cut), match)
        for values in permutations(cut):
            renamed = found.renamed(dict(zip(values, atoms, strict=True)))
            agreed = noted if renamed.terms.keys() == wanted.terms.keys() else None
            for monomial, factor in wanted.terms.items():
                agreed = agreed and agreed.compare(renamed.terms[monomial], factor)
            if agreed:
                yield from _each(atoms, values, agreed)


def _constants_above(value: Value, cut: tuple[Value, ...]) -> list[Value]:
    reached = [value]
    for part in reached:
        if part not in cut and (node := algebra.arithmetic_producer(part)):
            reached += [each for each in node.inputs if each not in reached]
    return [part for part in reached if part.is_const and part not in cut]


def _noting(constants: list[Value], match: Match) -> Match:
    is_half = any(value.producer is not None for value in constants)
    return replace(match, half_precision=True) if is_half else match


class fill:  # Named as luci's users know it.
    """`for conv, scale in fill(ops.CONV_2D, constant()).with_commutative_args_of(node)`.

    Gives the node's inputs in the order of the patterns, once for each order that fits.
    """

    def __init__(self, *patterns: Term) -> None:
        self._patterns = [folded(expression(pattern)) for pattern in patterns]

    def with_args_of(self, node: Node) -> Iterator[Sequence[Value]]:
        return self._fitting([node.inputs])

    def with_commutative_args_of(self, node: Node) -> Iterator[Sequence[Value]]:
        """The inputs are swapped only where the operator allows it."""
        return self._fitting(_orders(node.inputs, node.op in COMMUTATIVE))

    def _fitting(self, orders: list[Sequence[Value]]) -> Iterator[Sequence[Value]]:
        for values in orders:
            if len(values) == len(self._patterns) and any(_each(self._patterns, values, Match())):
                yield values
