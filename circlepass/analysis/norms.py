"""Finds "normalise x over these axes" from its square root, whatever the spelling."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from circlepass.analysis.algebra import Polynomial
from circlepass.analysis.axes import Layout, extent, flat, lies_within, moved, own_layout
from circlepass.analysis.moments import (
    AVERAGES,
    CENTRED,
    DEVIATION,
    ELEMENTWISE,
    INVERSE,
    MOVES,
    WIDE,
    Formula,
    Moments,
    Parameter,
    Term,
    X,
    spread,
)
from circlepass.ir import DType, Node, Value
from circlepass.ops import CLAMPS, names

ROOTS = names("POW RSQRT SQRT")
IMAGE_AXES: dict[int | None, tuple[int, ...]] = {3: (2,), 4: (1, 2)}
"""The axes that an instance norm runs over, by rank."""

_ROUNDING = 2e-7
_STEPS = ELEMENTWISE | MOVES
_MAX_STEPS = 12
_MAX_MOVES = 4
_MAX_TAIL = 32


@dataclass(frozen=True)
class Norm:
    """`result` is (x - mean) / sqrt(variance + epsilon) * scale + bias, then its activation."""

    moments: Moments
    is_centred: bool
    """If this is false, there is no mean, and the mean square stands for the variance."""
    epsilon: float
    x: Value
    layout: Layout
    """The layout of x. The result has it too, but for leading dimensions of size 1."""
    scale: Parameter | float
    bias: Parameter | float
    result: Value

    @property
    def dimensions(self) -> list[int]:
        """The dimensions of x that are normalised."""
        return [n for n, group in enumerate(self.layout) if not self.moments.axes.isdisjoint(group)]

    @property
    def is_trailing(self) -> bool:
        return self.moments.axes == set(flat(self.layout[self.dimensions[0] :]))

    @property
    def site(self) -> str | None:
        """The kind of site for the report. Instance and group norms have none."""
        if self.moments.outer_epsilon or not (self.is_trailing or len(self.dimensions) == 1):
            return None
        return "layernorm" if self.is_centred else "rmsnorm"


def is_centred(value: Value) -> bool:
    """Whether `value` is some tensor less its mean over the last dimension."""
    for x in _uncentred(_source(value)):
        moments = Moments(_source(x))
        term = moments.term(value)
        if term is not None and term.formula == CENTRED and moments.axes == set(term.layout[-1]):
            return True
    return False


class Spread(NamedTuple):
    """A variance or a power, plus an epsilon."""

    moments: Moments
    is_centred: bool
    epsilon: float


def read_norms(root: Node, of_one_place: bool = False) -> list[Norm]:
    """The values that are norms through the square root `root`, the most complete first.

    `of_one_place` looks for those over an image of a single place, which give just their bias.
    """
    found = read_spread(root, of_one_place)
    return list(_results(root, *found))[::-1] if found else []


def read_spread(root: Node, of_one_place: bool = False) -> Spread | None:
    """What the square root `root` is taken of."""
    exponent = root.inputs[1].scalar if root.op == "POW" else 0.5 if root.op == "SQRT" else -0.5
    radicand = root.inputs[0]
    if exponent not in (0.5, -0.5) or radicand.dtype not in WIDE:
        return None
    for x in _candidates(radicand):
        moments = Moments(x, IMAGE_AXES.get(x.rank, ())) if of_one_place else Moments(_source(x))
        term = moments.term(radicand) if 0 not in moments.sizes else None
        if term and (kind := spread(term.formula)) and root.output.shape == radicand.shape:
            centred, factor, epsilon = kind
            count = extent(tuple(moments.axes), moments.sizes)
            if factor != 1 and not (centred and abs(factor * (count - 1) / count - 1) < _ROUNDING):
                continue
            moments.correction = factor
            moments.terms[root.output] = Term(DEVIATION if exponent > 0 else INVERSE, term.layout)
            return Spread(moments, centred, epsilon / factor)
    return None


def _above(value: Value) -> Iterator[Node]:
    """The nearest nodes that lead to `value`, as far as the first reductions."""
    reached = [value]
    for each in islice(reached, _MAX_STEPS):
        node = each.producer
        if node is not None and (node.op in _STEPS or node.op in AVERAGES):
            yield node
            if node.op in _STEPS:
                operands = node.inputs if node.op in ELEMENTWISE else node.inputs[:1]
                reached += [v for v in operands if v not in reached and not v.is_const]


def _candidates(radicand: Value) -> Iterator[Value]:
    """Yield what x could be, judging by what is squared. A centred reading comes first."""
    for average in (node for node in _above(radicand) if node.op in AVERAGES):
        for node in islice(_above(average.inputs[0]), 3):
            if node.op == "SQUARED_DIFFERENCE":
                yield from node.inputs
                break
            is_product = node.op == "MUL" and not any(each.is_const for each in node.inputs)
            if is_product or node.op in ("SQUARE", "POW"):
                yield from _uncentred(_source(node.inputs[0]))
                yield node.inputs[0]
                break


def _uncentred(value: Value) -> Iterator[Value]:
    if node := value.made_by("SUB", "ADD"):
        for x, mean in (node.inputs, node.inputs[::-1]):
            if any(each.op in AVERAGES for each in islice(_above(mean), 4)):
                yield x


def _source(value: Value) -> Value:
    """The earliest value of which `value` is a rearrangement that keeps each axis whole."""
    source, steps = value, list[Node]()
    while (node := source.made_by(*MOVES)) and len(steps) < _MAX_MOVES:
        steps.insert(0, node)
        sizes = node.inputs[0].shape
        if sizes is None or node.inputs[0].dtype not in (*WIDE, DType.FLOAT16):
            break
        layout: Layout | None = own_layout(sizes)
        for step in steps:
            layout = None if layout is None else moved(step, layout, node.inputs[0])
        if layout is None:
            break
        source = node.inputs[0]
    return source


def _results(root: Node, moments: Moments, centred: bool, epsilon: float) -> Iterator[Norm]:
    unit = (CENTRED if centred else X) * INVERSE
    reached = list(islice(root.output.users, _MAX_TAIL))
    for node in islice(reached, _MAX_TAIL):
        if node.op not in _STEPS:
            continue
        result, is_last = node.output, node.activation in CLAMPS
        term = moments.before_activation(node) if is_last else moments.term(result)
        if term is None:
            continue
        if affine := _affine(term.formula, unit):
            spelling, scale = _spelling_of_x(moments, term.layout), _corrected(moments, affine[0])
            if spelling and scale is not None:
                yield Norm(moments, centred, epsilon, *spelling, scale, affine[1], result)
            is_last = is_last or result.sole_user is None
        if not is_last:
            reached += [user for user in islice(result.users, _MAX_TAIL) if user not in reached]


def _corrected(moments: Moments, scale: Parameter | float) -> Parameter | float | None:
    """The scale that gives the same result with the plain variance."""
    if moments.correction == 1:
        return scale
    if moments.outer_epsilon:
        return None
    gain: float = moments.correction**-0.5
    if not isinstance(scale, Parameter):
        return scale * gain
    numbers = scale.value.const
    return None if numbers is None else scale._replace(value=Value.constant(numbers * gain))


def _affine(formula: Formula, unit: Formula) -> tuple[Parameter | float, Parameter | float] | None:
    """The scale and the bias, if `formula` is `unit * scale + bias`."""
    marks = {("x", 1), ("inverse", 1)}
    terms = formula.terms.items()
    scale = Polynomial({monomial - marks: c for monomial, c in terms if marks <= monomial})
    if len(scale.terms) != 1 or len(terms) > len(unit.terms) + 1:
        return None
    factor, bias = _single(scale), _single(formula - unit * scale)
    return None if factor is None or bias is None else (factor, bias)


def _single(formula: Formula) -> Parameter | float | None:
    atom = next(iter(formula.atoms), None)
    if atom is None:
        return formula.coefficient()
    return atom if isinstance(atom, Parameter) and formula == Polynomial.atom(atom) else None


def _spelling_of_x(moments: Moments, layout: Layout) -> tuple[Value, Layout] | None:
    """The earliest float32 copy of x that is laid out like the result."""
    if any(0 < len(moments.axes.intersection(group)) < len(group) for group in layout):
        return None
    copies = [
        (value, term.layout)
        for value, term in moments.terms.items()
        if term and term.formula == X and value.dtype is DType.FLOAT32
        if len(term.layout) <= len(layout) and lies_within(layout, term.layout)
    ]
    return max(copies, key=lambda copy: len(copy[1]), default=None)
