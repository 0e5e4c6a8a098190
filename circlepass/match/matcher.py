"""Matches an expression against the graph, with backtracking."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, permutations
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from circlepass.analysis import algebra
from circlepass.analysis.affine import IMMODERATE, is_moderate
from circlepass.analysis.algebra import Monomial, Polynomial
from circlepass.ir import ACTIVATION, OPTION_DEFAULTS, Activation, Array, Node, Value
from circlepass.match.expressions import (
    Call,
    Either,
    Expr,
    Factor,
    Number,
    Shared,
    Term,
    Tested,
    Var,
    Viewed,
    behind_views,
    expression,
    folded,
    orders,
)
from circlepass.ops import VIEWS

_MAX_CUTS = 200


class Merged(NamedTuple):
    """What a `factor` binds: its numbers, and the largest of the constants that they came from."""

    numbers: Array
    original: Value | None


class Match(NamedTuple):
    bound: Mapping[str, Any] = MappingProxyType({})
    """The bindings by name: Values, Nodes for `named` operators, and Merged factors."""
    label: str | None = None
    """The pattern's name in reasons. Where it is set, one flaw is let through."""
    flaw: tuple[str, Value | None] | None = None
    half_precision: bool = False
    ends: tuple[Value, ...] = ()
    """The values at which the pattern stops."""
    kept: tuple[Value, ...] = ()
    handled: tuple[Node, ...] = ()
    """The nodes whose fused activation is part of the pattern."""

    def bind(self, name: str | None, item: object) -> Iterator[Match]:
        if name is None or self.bound.get(name) is item:
            yield self
        elif name not in self.bound:
            yield self._replace(bound={**self.bound, name: item})

    def flawed(self, reason: str, value: Value | None = None) -> Match | None:
        return self._replace(flaw=(reason, value)) if self.label and not self.flaw else None

    def compare(self, found: float, wanted: float) -> Match | None:
        if algebra.is_close(found, wanted, self.half_precision):
            return self
        is_near = self.label and abs(found - wanted) <= algebra.NEAR * abs(wanted)
        return (
            self.flawed(algebra.wrong_number(found, wanted, str(self.label))) if is_near else None
        )


def matches(expr: Expr, value: Value, match: Match | None) -> Iterator[Match]:
    if match is None:
        return
    match expr:
        case Var(name=name):
            yield from match._replace(ends=(*match.ends, value)).bind(name, value)
        case Call() if value.producer is not None:
            yield from _call(expr, value.producer, value, match)
        case Number(value=wanted) if (number := value.scalar) is not None:
            yield from filter(None, [_noting([value], match).compare(number, wanted)])
        case Either(args=choices):
            for choice in choices:
                if choice.admits(value):
                    yield from matches(choice, value, match)
        case Tested(args=(inner,), test=test, reason=reason):
            for found in matches(inner, value, match):
                tested = found if test(value) else found.flawed(reason, value) if reason else None
                yield from filter(None, [tested])
        case Shared(args=(inner,)):
            yield from matches(inner, value, match._replace(kept=(*match.kept, value)))
        case Viewed(args=(inner,)):
            # The furthest first, so that a variable stands for what is behind all the views.
            path = behind_views(value)
            for depth, source in reversed([*enumerate(path)]):
                sizes = [
                    v for each in path[:depth] if each.producer for v in each.producer.inputs[1:]
                ]
                yield from matches(inner, source, match._replace(ends=(*match.ends, *sizes)))


def _each(exprs: Sequence[Expr], values: Sequence[Value], match: Match) -> Iterator[Match]:
    if not exprs:
        yield match
        return
    for partial in matches(exprs[0], values[0], match):
        yield from _each(exprs[1:], values[1:], partial)


def _call(call: Call, node: Node, value: Value, match: Match) -> Iterator[Match]:
    if call.is_arithmetic:
        yield from _algebraic(call, value, match)
    elif node.op in call.ops:
        if call.result is None or node.outputs[call.result :][:1] == [value]:
            yield from _structural(call, node, match)
    elif call.is_relu and call.args:
        (operand,), user = call.args, value.sole_user
        if node.op == "MAXIMUM":
            yield from _structural(Call((node.op,), (operand, Number(0.0))), node, match)
        # With a second reader, another part of the pattern could look through the activation.
        elif node.activation == Activation.RELU and user and user.inputs.count(value) == 1:
            fused = match._replace(handled=(*match.handled, node))
            if operand.is_arithmetic:
                yield from matches(operand, value, fused)


def _structural(call: Call, node: Node, match: Match) -> Iterator[Match]:
    args, wanted = call.args or (), dict(call.options)
    is_open = call.is_open or call.args is None
    if not is_open and any(node.inputs[len(args) :]):
        return
    if not is_open and call.name is None:
        # The engine looks after the activation. The rest change nothing in float.
        for option in sorted(node.options.keys() - {*wanted, ACTIVATION, "pot_scale_int16"}):
            wanted[option] = 1.0 if option == "beta" else OPTION_DEFAULTS.get(option, 0)
    checked: Match | None = match
    for option, setting in wanted.items():
        if checked and node.option(option) != setting:
            reason = f"{option} is {node.option(option)}, {match.label} needs {setting}"
            checked = checked.flawed(reason, node.output)
    if checked is None:
        return
    if node.op in VIEWS:  # Their result's shape says all that these do.
        checked = checked._replace(ends=(*checked.ends, *node.inputs[1:]))
    for named in checked.bind(call.name, node):
        for inputs in orders(node) if args else [[]]:
            absent = [node.input(place) for place in range(len(inputs), len(args))]
            yield from _each(args, [*inputs, *absent], named)


def _algebraic(call: Call, value: Value, match: Match) -> Iterator[Match]:
    wanted, atoms = call.polynomial, [a for a in call.atoms if not isinstance(a, Factor)]
    has_factors = len(atoms) < len(call.atoms)
    for cut in islice(algebra.cuts(value, len(atoms), call.most_nodes, has_factors), _MAX_CUTS):
        found = algebra.expand(value, cut.__contains__, has_factors)
        if found is None or not (has_factors or len(found.terms) == len(wanted.terms)):
            continue
        near = algebra.reach(value, call.most_nodes, cut)
        constants = [each for each in near if each.is_const and each not in cut]
        for values in permutations(cut):
            if all(atom.admits(each) for atom, each in zip(atoms, values, strict=True)):
                terms = _by_term(found, dict(zip(values, atoms, strict=True)))
                if agreed := _agreed(terms, wanted, constants, _noting(constants, match)):
                    yield from _each(atoms, values, agreed)


def _by_term(found: Polynomial[Value], names: Mapping[Value, Expr]) -> dict[Monomial[Expr], Any]:
    """The coefficients, into which each atom that has no name is multiplied: it is a constant."""
    terms: dict[Monomial[Expr], Any] = {}
    for monomial, number in found.terms.items():
        term = frozenset((names[atom], power) for atom, power in monomial if atom in names)
        with np.errstate(all="ignore"):
            parts = [np.asarray(a.const, float) ** power for a, power in monomial if a not in names]
            terms[term] = terms.get(term, 0) + np.prod(np.broadcast_arrays(number, *parts), axis=0)
    return terms


def _agreed(
    terms: dict[Monomial[Expr], Any], wanted: Polynomial[Expr], constants: list[Value], match: Match
) -> Match | None:
    agreed: Match | None = match
    merged: dict[str | None, Array] = {}
    for monomial, number in wanted.terms.items():
        factors = {each for each in monomial if isinstance(each[0], Factor)}
        found = terms.pop(monomial - factors, None)
        if found is None or not np.size(found) or agreed is None:
            return None
        if not factors:
            agreed = agreed.compare(float(found.flat[0]), number) if not np.ptp(found) else None
        for part, _ in factors:
            numbers = np.asarray(found / number)
            if not np.allclose(
                merged.setdefault(getattr(part, "name", None), numbers), numbers, 1e-6, 0
            ):
                return None
    if terms or agreed is None:
        return None
    if merged and not all(
        map(is_moderate, [*merged.values(), *(c.const for c in constants if c.scalar != 0)])
    ):
        return agreed.flawed(IMMODERATE)
    largest = max(constants, key=lambda each: each.size or 0, default=None)
    for name, numbers in merged.items():
        agreed = agreed and next(agreed.bind(name, Merged(numbers, largest)), None)
    return agreed


def _noting(constants: list[Value], match: Match) -> Match:
    is_half = any(value.producer is not None for value in constants)
    return match._replace(half_precision=True) if is_half else match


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
        return self._fitting(orders(node))

    def _fitting(self, choices: list[list[Value]]) -> Iterator[Sequence[Value]]:
        for values in choices:
            if len(values) == len(self._patterns) and any(_each(self._patterns, values, Match())):
                yield values
