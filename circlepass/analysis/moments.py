"""Reads the values around a tensor x as polynomials in x and its moments.

The mean is linear, so every spelling of the variance comes out as POWER - MEAN², and the mean of
a centred value as 0.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable
from typing import NamedTuple, TypeAlias

from circlepass.analysis.algebra import ARITHMETIC, Polynomial, TooComplex, combine
from circlepass.analysis.axes import Layout, broadcast, extent, flat, moved, own_layout
from circlepass.ir import Activation, DType, Node, Value
from circlepass.ops import VIEWS, names

Formula: TypeAlias = Polynomial[Hashable]

X: Formula = Polynomial.atom("x")
MEAN: Formula = Polynomial.atom("mean")
POWER: Formula = Polynomial.atom("power")
"""The mean of x²."""
DEVIATION: Formula = Polynomial.atom("deviation")
INVERSE: Formula = Polynomial.atom("inverse")
"""1 / DEVIATION."""
CENTRED, VARIANCE = X - MEAN, POWER - MEAN * MEAN

MOVES = VIEWS | names("CAST TRANSPOSE")
AVERAGES = names("MEAN SUM")
ELEMENTWISE = names("BROADCAST_TO MAXIMUM RELU").union(ARITHMETIC)
WIDE = (DType.FLOAT32, DType.FLOAT64)

_MAX_NODES = 96
_MAX_DEPTH = 24
_ROUNDING = 2e-7
"""How far n times a float32 1/n can be from 1."""


class Term(NamedTuple):
    formula: Formula
    layout: Layout


class Parameter(NamedTuple):
    """An atom for a value that is not followed, such as a scale."""

    value: Value
    layout: Layout


def spread(formula: Formula) -> tuple[bool, float, float] | None:
    """Read a multiple of a variance or a power, plus an epsilon. Return whether it is centred, the
    factor, and the epsilon."""
    epsilon, factor = formula.coefficient(), formula.coefficient("power")
    if not (epsilon >= 0 and factor > 0):
        return None
    rest = _snapped((formula - Polynomial.number(epsilon)) * Polynomial.number(1 / factor))
    return (rest == VARIANCE, factor, epsilon) if rest in (VARIANCE, POWER) else None


class Moments:
    """The terms of the values that are computed from `source`, which is x."""

    def __init__(self, source: Value, counted: Collection[int] = ()) -> None:
        """The axes `counted` are followed even if their size is 1."""
        self.source, self.sizes = source, source.dims
        self.usual = tuple(
            (axis,) if axis in counted else group
            for axis, group in enumerate(own_layout(self.sizes))
        )
        """The layout in which the statistics are taken."""
        self.terms: dict[Value, Term | None] = {source: Term(X, self.usual)}
        self.axes: frozenset[int] = frozenset()
        """The axes of the source that every mean runs over."""
        self.outer_epsilon: float | None = None
        """What is added to the deviation before it divides."""
        self.correction = 1.0
        """The factor on the variance under the root: n / (n - 1) where that is unbiased."""
        self.idle_clamps: list[Node] = []
        """The nodes whose fused RELU acts on a variance."""

    def term(self, value: Value, depth: int = 0) -> Term | None:
        """Return None for a value that does not come from x in a way that is understood."""
        if value not in self.terms:
            node = value.producer
            if node is None or depth > _MAX_DEPTH or len(self.terms) > _MAX_NODES:
                return None
            found = self.before_activation(node, depth)
            if found is not None and node.activation:
                if node.activation == Activation.RELU and spread(found.formula):
                    self.idle_clamps.append(node)
                else:
                    found = None
            self.terms[value] = found
        return self.terms[value]

    def before_activation(self, node: Node, depth: int = 0) -> Term | None:
        if len(node.outputs) != 1 or node.output.dtype not in WIDE:
            return None
        if node.op in ELEMENTWISE:
            try:
                return self._elementwise(node, depth)
            except TooComplex:
                return None
        if node.op not in MOVES and node.op not in AVERAGES:
            return None
        operand = self.term(node.inputs[0], depth + 1)
        if operand is None:
            return None
        return self._moved(node, operand) if node.op in MOVES else self._averaged(node, operand)

    def _moved(self, node: Node, operand: Term) -> Term | None:
        layout = moved(node, operand.layout, self.source)
        return None if layout is None else Term(operand.formula, layout)

    def _averaged(self, node: Node, operand: Term) -> Term | None:
        rank = len(operand.layout)
        dimensions = {each % rank for each in node.inputs[1].ints or ()} if rank else set()
        axes = flat([operand.layout[dimension] for dimension in dimensions])
        count = extent(axes, self.sizes) if node.op == "SUM" else 1
        if not axes or count < 1 or (self.axes and self.axes != frozenset(axes)):
            return None
        total: Formula = Polynomial.number(0)
        for monomial, factor in operand.formula.terms.items():
            powers = dict(monomial)
            degree = powers.pop("x", 0)
            if degree > 2 or not powers.keys() <= {"mean"}:
                return None
            if degree:
                moment = "mean" if degree == 1 else "power"
                powers[moment] = powers.get(moment, 0) + 1
            total += Polynomial({frozenset(powers.items()): factor * count})
        self.axes, self.usual = frozenset(axes), operand.layout
        keeps = node.option("keep_dims")
        groups = enumerate(operand.layout)
        layout = [() if n in dimensions else g for n, g in groups if keeps or n not in dimensions]
        return Term(_snapped(total), tuple(layout))

    def _elementwise(self, node: Node, depth: int) -> Term | None:
        values = node.inputs[:1] if node.op == "BROADCAST_TO" else node.inputs
        terms = [None if value.is_const else self.term(value, depth + 1) for value in values]
        layouts = [term.layout for term in terms if term is not None]
        shape = node.output.static_shape if node.op == "BROADCAST_TO" else node.output.shape
        layout = None
        if layouts and shape is not None:
            layout = broadcast(layouts, shape, self.usual, self.sizes)
        if layout is None:
            return None
        operands = [
            self._independent(value, layout) if term is None else term.formula
            for value, term in zip(values, terms, strict=True)
        ]
        formula = self._computed(node.op, operands)
        return None if formula is None else Term(formula, layout)

    def _independent(self, value: Value, result: Layout) -> Formula:
        shape, number = value.static_shape, value.scalar
        if shape is None or (number is not None and not math.isfinite(number)):
            raise TooComplex
        pairs = list(zip(shape, result[len(result) - len(shape) :], strict=True))
        if any(size not in (1, extent(group, self.sizes)) for size, group in pairs):
            raise TooComplex  # It could enlarge a dynamic dimension.
        if number is not None:
            return Polynomial.number(number)
        return Polynomial.atom(Parameter(value, tuple(() if n == 1 else g for n, g in pairs)))

    def _computed(self, op: str, operands: list[Formula]) -> Formula | None:
        first, last = operands[0], operands[-1]
        if op == "BROADCAST_TO":
            return first
        if op in ("RELU", "MAXIMUM"):
            kept = [each for each in operands if each.terms]
            return kept[0] if len(kept) == 1 and spread(kept[0]) else None
        if op == "DIV" and last.atoms:
            return first * self._inverse(last)
        if op == "POW" and last == Polynomial.number(-1):
            return self._inverse(first)
        if op in ("ADD", "SUB") and _is_shifted(first) and _is_shifted(last):
            return None  # Two shifts may round on purpose, or overflow, where their sum does not.
        result = combine(op, operands)
        return _snapped(result) if op in ("MUL", "DIV") else result

    def _inverse(self, divisor: Formula) -> Formula:
        epsilon = divisor.coefficient()
        is_deviation = epsilon >= 0 and divisor == DEVIATION + Polynomial.number(epsilon)
        if not is_deviation or self.outer_epsilon not in (None, epsilon):
            raise TooComplex
        self.outer_epsilon = epsilon
        return INVERSE


def _is_shifted(formula: Formula) -> bool:
    return any(all(isinstance(atom, Parameter) for atom, _ in term) for term in formula.terms)


def _snapped(formula: Formula) -> Formula:
    """Round to exactly 1 the factors that differ from it only by the rounding of 1/n."""
    return Polynomial(
        {
            monomial: math.copysign(1, factor) if abs(abs(factor) - 1) < _ROUNDING else factor
            for monomial, factor in formula.terms.items()
        }
    )
