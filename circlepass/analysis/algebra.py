"""The algebraic view: a region of elementwise arithmetic as a polynomial over opaque atoms."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

from circlepass.ir import DType, Node, Value

MAX_DEGREE = 6
MAX_TERMS = 64
MAX_NODES = 32
_MAX_OFFSET = 1024
"""Larger constants that meet may round on purpose, as in (x + 2**23) - 2**23."""
NEAR = 0.25
"""A constant within this fraction of the wanted one makes a near miss."""

Atom = TypeVar("Atom", bound=Hashable)
Monomial: TypeAlias = frozenset[tuple[Atom, int]]
"""Atoms with their powers. The empty one is the constant term."""


class TooComplex(Exception):
    """A region is past the bounds that keep the view cheap."""


@dataclass(frozen=True)
class Polynomial(Generic[Atom]):
    terms: Mapping[Monomial[Atom], float]

    @staticmethod
    def number(value: float) -> Polynomial[Atom]:
        return Polynomial({frozenset(): value} if value else {})

    @staticmethod
    def atom(atom: Atom) -> Polynomial[Atom]:
        return Polynomial({frozenset({(atom, 1)}): 1.0})

    @property
    def atoms(self) -> set[Atom]:
        return {atom for monomial in self.terms for atom, _ in monomial}

    def coefficient(self, *factors: Atom) -> float:
        """Return a term's coefficient: `coefficient(x, x)` for x², `coefficient()` for 1."""
        return self.terms.get(frozenset(Counter(factors).items()), 0.0)

    def __add__(self, other: Polynomial[Atom]) -> Polynomial[Atom]:
        return _summed([*self.terms.items(), *other.terms.items()])

    def __neg__(self) -> Polynomial[Atom]:
        return Polynomial({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: Polynomial[Atom]) -> Polynomial[Atom]:
        return self + -other

    def __mul__(self, other: Polynomial[Atom]) -> Polynomial[Atom]:
        pairs = [(left, right) for left in self.terms.items() for right in other.terms.items()]
        return _summed([(_product(m, n), a * b) for (m, a), (n, b) in pairs])

    def __pow__(self, exponent: int) -> Polynomial[Atom]:
        return self if exponent == 1 else self * self ** (exponent - 1)


def _product(left: Monomial[Atom], right: Monomial[Atom]) -> Monomial[Atom]:
    powers = dict(left)
    for atom, power in right:
        powers[atom] = powers.get(atom, 0) + power
    if sum(powers.values()) > MAX_DEGREE:
        raise TooComplex
    return frozenset(powers.items())


def _summed(terms: list[tuple[Monomial[Atom], float]]) -> Polynomial[Atom]:
    total: dict[Monomial[Atom], float] = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0.0) + factor
    if len(total) > MAX_TERMS:
        raise TooComplex
    return Polynomial({monomial: factor for monomial, factor in total.items() if factor})


ARITHMETIC = ("ADD", "SUB", "MUL", "DIV", "NEG", "SQUARE", "SQUARED_DIFFERENCE", "POW")


def is_polynomial(op: str, last_operand: float | None) -> bool:
    """Whether `op` keeps to polynomials, given its last operand where that is a number."""
    if op == "DIV":
        return bool(last_operand)
    if op == "POW":
        return last_operand in range(1, MAX_DEGREE + 1)
    return op in ARITHMETIC


def combine(op: str, operands: Sequence[Polynomial[Atom]]) -> Polynomial[Atom]:
    first, last = operands[0], operands[-1]
    if op in ("DIV", "POW"):
        number = last.coefficient()
        if last.atoms or not is_polynomial(op, number):
            raise TooComplex
        return first * Polynomial.number(1 / number) if op == "DIV" else first ** int(number)
    if op in ("ADD", "SUB") and min(abs(each.coefficient()) for each in operands) > _MAX_OFFSET:
        raise TooComplex
    match op:
        case "ADD":
            return first + last
        case "SUB":
            return first - last
        case "MUL" | "SQUARE":
            return first * last
        case "NEG":
            return -first
    return (first - last) ** 2


def arithmetic_producer(value: Value, any_constant: bool = False) -> Node | None:
    """With `any_constant`, a divisor need not be one number."""
    node = value.producer
    if node is None or node.op not in ARITHMETIC or value.dtype is not DType.FLOAT32:
        return None
    last = node.inputs[-1]
    is_usual = node.op not in ("DIV", "POW") or is_polynomial(node.op, last.scalar)
    return node if is_usual or (any_constant and node.op == "DIV" and last.is_const) else None


def reach(value: Value, max_nodes: int, ends: Collection[Value] = ()) -> list[Value]:
    """Return `value`, and what the arithmetic above it reads within `max_nodes` steps."""
    found, level = [value], [value]
    while level and max_nodes and len(found) < 4 * MAX_NODES:
        nodes = [node for v in level if v not in ends and (node := arithmetic_producer(v, True))]
        level = [v for node in nodes for v in node.inputs if v not in found]
        found, max_nodes = found + level, max_nodes - 1
    return found


def expand(
    value: Value, is_atom: Callable[[Value], bool], any_constant: bool = False
) -> Polynomial[Value] | None:
    """`value` as a polynomial, or None if it is too large a one.

    The atoms are the values that `is_atom` picks, and those that no arithmetic computes.
    Constants filled with one number become coefficients. Fused activations are looked through:
    the engine refuses a rewrite that crosses one, and `is_atom` can stop at them.
    """
    known: dict[Value, Polynomial[Value]] = {}
    budget = iter(range(MAX_NODES))

    def view(part: Value) -> Polynomial[Value]:
        if part not in known:
            node, number = arithmetic_producer(part, any_constant), part.scalar
            if is_atom(part) or (node is None and number is None):
                known[part] = Polynomial.atom(part)
            elif node is None:
                known[part] = Polynomial.number(number or 0.0)
            elif next(budget, None) is None:
                raise TooComplex
            elif node.op == "DIV" and node.inputs[1].scalar is None:
                inverse = Polynomial({frozenset({(node.inputs[1], -1)}): 1.0})
                known[part] = view(node.inputs[0]) * inverse
            else:
                known[part] = combine(node.op, [view(each) for each in node.inputs])
        return known[part]

    try:
        return view(value)
    except TooComplex:
        return None


def cuts(
    value: Value, atom_count: int, max_nodes: int, any_constant: bool
) -> Iterator[tuple[Value, ...]]:
    """Each way to pick `atom_count` values so that `value` is a polynomial of just those."""

    def search(
        pending: tuple[Value, ...], atoms: tuple[Value, ...], seen: frozenset[Value], nodes: int
    ) -> Iterator[tuple[Value, ...]]:
        if not pending:
            if len(atoms) == atom_count:
                yield atoms
            return
        first, rest = pending[0], pending[1:]
        if first in seen:
            yield from search(rest, atoms, seen, nodes)
            return
        seen |= {first}
        if first.is_const if any_constant else first.scalar is not None:
            yield from search(rest, atoms, seen, nodes)
        if len(atoms) < atom_count and first is not value:
            yield from search(rest, (*atoms, first), seen, nodes)
        node = arithmetic_producer(first, any_constant)
        if node is not None and nodes < max_nodes:
            yield from search((*rest, *node.inputs), atoms, seen, nodes + 1)

    return search((value,), (), frozenset(), 0)


def is_close(found: float, wanted: float, half_precision: bool = False) -> bool:
    """Whether `found` is `wanted` as exporters round it. Nobody rounds 1 or 0.5."""
    is_round = (wanted * 64).is_integer()
    tolerance = 1e-6 if is_round else 1e-3 if half_precision else 2e-5
    return abs(found - wanted) <= tolerance * abs(wanted)


def wrong_number(found: float, needed: float, label: str) -> str:
    digits = next((n for n in range(4, 9) if f"{found:.{n}g}" != f"{needed:.{n}g}"), 9)
    shown = f"{found:.2f}" if float(f"{found:.7g}") == round(found, 2) else f"{found:.{digits}g}"
    return f"the constant is {shown}, {label} needs {needed:.{digits}g}"
