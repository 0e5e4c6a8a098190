"""Lowers all the operators that complex tensors connect, in one patch."""

from __future__ import annotations

from collections.abc import Callable, Collection

import numpy as np

from circlepass.ir import FLEX, DType, Node, Value
from circlepass.ops import MOVEMENT
from circlepass.passes.common.custom import take_over
from circlepass.passes.common.views import passed_on
from circlepass.passes.convert.spectra.operators import (
    OPERATORS,
    TRANSFORMS,
    Operand,
    is_complex,
    on_pairs,
)
from circlepass.passes.convert.spectra.pairs import Pair, power
from circlepass.rewrite import Numbers, Patch, Rule, Stage, require
from circlepass.rewrite.region import Region

_ANGLE = f"{FLEX}Angle"
_KEEP_ZEROS = MOVEMENT | {"DIV", "MUL", "NEG"}


class _Island:
    """The operators around the root that have to go, and those below them, on pairs."""

    def __init__(self, op: Patch, has_to_go: Callable[[Node], object]) -> None:
        self._op, self._members = op, _connected(op.root)
        self._known: dict[Value, Operand] = {}
        self._going: dict[Node, None] = {}
        for node in op.context.graph.nodes:
            if node in self._members and not self._is_edge(node):
                sources = (each.producer for each in filter(_links, node.inputs))
                if has_to_go(node) or any(each in self._going for each in sources):
                    self._going[node] = None

    def lower(self) -> None:
        replacements: dict[Value, Value] = {}
        for node in self._going:
            for old in node.outputs:
                new = self._operand(old)
                x, square = self._known[node.inputs[0]], _square_of(old)
                if square and isinstance(x, Pair):
                    replacements[square] = self._known[square] = power(self._op, x)
                elif self._is_read_outside(old):
                    replacements[old] = _as_tensor(self._op, new, old)
        self._require_progress(replacements)
        take_over(self._op, replacements)
        self._require_steady_angles()

    def _is_edge(self, node: Node) -> bool:
        """Whether it takes a part of a tensor that stays complex."""
        x = node.inputs[0]
        return node.op in ("IMAG", "REAL") and not (self._is_computed(x) or x.is_const)

    def _is_computed(self, value: Value) -> bool:
        """A transform that may stay does, since its kernel needs no tables."""
        node = value.producer
        is_inner = is_complex(value) and node in self._members and node.op not in TRANSFORMS
        return is_inner or node in self._going

    def _is_read_outside(self, value: Value) -> bool:
        return value.is_visible or any(user not in self._going for user in value.users)

    def _operand(self, value: Value) -> Operand:
        if value not in self._known and (node := value.producer) and self._is_computed(value):
            built = on_pairs(self._op, node, [*map(self._operand, node.inputs)])
            require(len(built) == len(node.outputs), f"this {node.kind} has too few results")
            self._known.update(zip(node.outputs, built, strict=True))
        elif value not in self._known:
            self._op.stop_at(value)
            self._known[value] = _taken_apart(self._op, value) if is_complex(value) else value
        return self._known[value]

    def _require_progress(self, replacements: Collection[Value]) -> None:
        """Operators that run somewhere do not give way to more on the CPU."""
        target = self._op.context.target
        given = [v for v in self._op.boundary if is_complex(v) and not v.is_const]
        conversions = 2 * len(given) + sum(map(is_complex, replacements))
        is_stuck = all(map(target.leaves_to_cpu, self._going)) and conversions > len(self._going)
        reason = "converting its complex inputs and outputs would take more operators"
        require(not is_stuck or any(map(target.fails_on, self._going)), reason)

    def _require_steady_angles(self) -> None:
        """Some bins of a transform are real. Each kernel gives their zeros a sign of its own."""
        if not any(node.op in TRANSFORMS for node in self._going):
            return
        parts = (node.output for node in self._going if node.kind in ("IMAG", "FlexImag"))
        has_angle = any(node.op == "ATAN2" for node in Region(self._op).new_nodes)
        is_steady = not (has_angle or any(map(_feeds_an_angle, parts)))
        require(is_steady, "the phase of a real bin could jump from -π to π")


def _links(value: Value) -> bool:
    """An angle counts, so that it can go if it is only turned into a complex number again."""
    return is_complex(value) or value.made_by(_ANGLE) is not None


def _is_member(node: Node) -> bool:
    values = [*node.inputs, *node.outputs]
    if node.op not in OPERATORS or not any(map(is_complex, values)):
        return False
    is_single = all(each.dtype not in (DType.COMPLEX128, DType.FLOAT64) for each in values)
    return is_single and all([node.inputs, node.outputs, *values])


def _connected(root: Node) -> set[Node]:
    found, pending = set[Node](), [root]
    while pending:
        if (node := pending.pop()) not in found and _is_member(node):
            found.add(node)
            for value in filter(_links, (*node.inputs, *node.outputs)):
                pending += filter(None, [value.producer, *value.users] * (not value.is_const))
    return found


def _taken_apart(op: Patch, x: Value) -> Pair:
    return Pair.of(op, np.asarray(x.const)) if x.is_const else Pair(op.REAL(x), op.IMAG(x))


def _as_tensor(op: Patch, new: Operand, old: Value) -> Value:
    """No builtin makes a complex number of its parts, but BITCAST reads two floats as one."""
    if isinstance(new, Value):
        require(new.dtype is old.dtype, "this value is not float32", old)
        return passed_on(op, new, old)
    require(old.shape is not None, "the rank of this value is not known", old)
    parts = op.PACK(*new.filled(op), values_count=2, axis=len(old.dims))
    return op.BITCAST(parts, like=Value(old.dtype, old.shape))


def _square_of(size: Value) -> Value | None:
    """The square of a magnitude, if nothing else is made of that."""
    user = size.sole_user if size.made_by("COMPLEX_ABS", f"{FLEX}ComplexAbs") else None
    if user is None or user.activation or user.output.shape != size.shape:
        return None
    is_power = user.op == "POW" and user.inputs[1].scalar == 2
    is_product = user.op in ("MUL", "SQUARE") and set(user.inputs) == {size}
    return user.output if is_power or is_product else None


def _feeds_an_angle(value: Value) -> bool:
    return any(
        user.kind in ("ATAN2", "FlexAtan2")
        or (user.op in _KEEP_ZEROS and any(map(_feeds_an_angle, user.outputs)))
        for user in value.users
    )


class ResolveComplex(Rule):
    """Compute Flex operators on complex numbers, and FFTs that have no kernel, on real tensors."""

    name = "resolve_flex_spectra"
    roots = frozenset(each for each in OPERATORS if each.startswith(FLEX) or each in TRANSFORMS)
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED
    shares = True

    def rewrite(self, op: Patch, node: Node) -> None:
        target = op.context.target
        if _is_member(node) and target.fails_on(node):
            _Island(op, target.fails_on).lower()


class LowerComplex(Rule):
    """Lower complex tensors to pairs of real ones, and FFTs to products with small tables."""

    name = "decompose_complex"
    roots = OPERATORS
    stage = Stage.LEGALIZE
    numbers = Numbers.QUANTIZED
    shares = True
    materializations = ("BITCAST", "IMAG", "REAL", "RESHAPE")

    def rewrite(self, op: Patch, node: Node) -> None:
        if _is_member(node) and node.graph is not None:
            _Island(op, lambda each: each is node or op.context.target.fault(each)).lower()
