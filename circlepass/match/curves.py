"""Finds the chains of elementwise operators that compute a function of one tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile

import numpy as np

from circlepass.ir import ACTIVATION, DYNAMIC, Activation, DType, Node, Shape, Value
from circlepass.match.expressions import Call, Expr, Number
from circlepass.match.function import Function, Instruction
from circlepass.match.scaled_copies import copy_ratios, may_be_copies
from circlepass.ops import CLAMPS, ELEMENTWISE, VIEWS, names

_MAX_NODES = 64
_MAX_WIDTH = 8
_MAX_STEPS = 16
_MAX_SCALINGS = 3

SAMPLED = ELEMENTWISE - names(
    "ATAN2 CEIL COS EQUAL FLOOR GELU LOGICAL_AND LOGICAL_OR NOT_EQUAL ROUND SIN"
)
"""The operators that a grid can judge: none that is periodic or singles out a point."""

_CLAMPING = names("MAXIMUM MINIMUM RELU RELU6")


@dataclass
class Curve:
    """`result` is an elementwise function of `sources`: one value, or scaled copies of one."""

    result: Value
    sources: dict[Value, float]
    """Each source, with its ratio to the first."""
    nodes: list[Node]
    is_forked: bool
    """Whether the argument is used more than once."""
    _traced: dict[tuple[Value, bool], Traced] = field(default_factory=dict)

    def traced(self, x: Value, with_clamps: bool) -> Traced:
        if (x, with_clamps) not in self._traced:
            self._traced[x, with_clamps] = Traced(self, x, with_clamps)
        return self._traced[x, with_clamps]


class Traced:
    """A curve as a Function of one of its sources."""

    def __init__(self, curve: Curve, x: Value, with_clamps: bool) -> None:
        self.activations: list[Node] = []
        """The nodes whose fused activation is part of the function."""
        self.half_precision = False
        self.uneven: Node | None = None
        """A node whose constant is not one number, and was taken for its median."""
        self.step_results: list[Value] = []
        self.is_sound = True
        """False if a reshaped operand may broadcast against another."""
        self._with_clamps = with_clamps
        self._steps: list[Instruction] = []
        self._numbers = {x: 0}
        self._views: dict[Value, Node | None] = dict.fromkeys(curve.sources)
        for copy, ratio in curve.sources.items():
            if copy is not x:
                factor = float(f"{ratio / curve.sources[x]:.7g}")
                self._add(copy, Instruction("MUL", (), (0, (factor,))))
        self._visit(curve.result)
        self.function: Function = tuple(self._steps)
        self.last_view = self._views[curve.result]
        """The operator that gave the result its shape, if that is not the shape of x."""

    def _add(self, value: Value, step: Instruction) -> None:
        self._steps.append(step)
        self.step_results.append(value)
        self._numbers[value] = len(self._steps)

    def _visit(self, value: Value) -> int:
        node = value.producer
        if value in self._numbers or node is None:
            return self._numbers[value]
        if node.op in VIEWS:
            self._numbers[value], self._views[value] = self._visit(node.inputs[0]), node
            return self._numbers[value]
        operands = tuple(self._operand(node, each) for each in node.inputs)
        variables = [each for each in node.inputs if not each.is_const]
        views = {self._views[each] for each in variables}
        self._views[value] = self._views[max(variables, key=lambda each: each.rank or 0)]
        if views != {None} and not _same_elements([value, *variables], len(views) == 1):
            self.is_sound = False
        options = [("alpha", node.option("alpha"))] if node.op == "LEAKY_RELU" else []
        # A smooth formula has no use for a clamp, but the one that bounds an approximate erf.
        if node.activation in (CLAMPS if self._with_clamps else [Activation.RELU_N1_TO_1]):
            options.append((ACTIVATION, node.activation))
            self.activations.append(node)
        self._add(value, Instruction(node.op, tuple(options), operands))
        return self._numbers[value]

    def _operand(self, node: Node, value: Value) -> int | tuple[float]:
        if not value.is_const:
            return self._visit(value)
        self.half_precision |= value.producer is not None or value.dtype is DType.FLOAT16
        number = value.scalar
        if number is None:
            self.uneven, number = node, float(np.median(np.asarray(value.const)))
        return (number,)


def _same_elements(values: list[Value], same_view: bool) -> bool:
    if len({value.size for value in values}) > 1 or any(value.shape is None for value in values):
        return False
    shapes: set[Shape] = {tuple(dropwhile(lambda n: n == 1, v.dims)) for v in values}
    if values[0].size is not None:
        return True
    return len(shapes) == 1 and (same_view or shapes.pop().count(DYNAMIC) == 1)


def _variables(value: Value, lenient: bool) -> list[Value] | None:
    """What `value` is an elementwise function of, if it is one."""
    node = value.producer
    if node is None or value.dtype not in (DType.FLOAT32, DType.FLOAT16, DType.BOOL):
        return None
    if node.op in VIEWS:
        return None if node.inputs[0].is_const else node.inputs[:1]
    if node.op not in SAMPLED:
        return None
    variables = []
    for each in node.inputs:
        if not each.is_const:
            variables.append(each)
        elif each.scalar is None and not (lenient and _is_mostly_one_number(each)):
            return None
    return variables or None


def _is_mostly_one_number(value: Value) -> bool:
    numbers = np.asarray(value.const)
    return bool(numbers.size and np.mean(numbers == np.median(numbers)) > 0.5)


def curves(result: Value, is_closed: bool, lenient: bool = False) -> Iterator[Curve]:
    """Yield each way to see `result` as a function of one value, the shortest chain first.

    With `is_closed`, only chains that fork and meet again, between a few scalings on either side.
    """
    first = _variables(result, lenient)
    if first is None:
        return
    frontier: dict[Value, list[Value]] = {result: first}
    ends: list[Value] = []
    nodes: list[Node] = []
    seen, is_forked, limit = {result}, False, _MAX_NODES
    while frontier and len(nodes) < limit:
        # Taking the latest first opens a value only after all its users in the chain.
        value = max(frontier, key=_position)
        inputs = frontier.pop(value)
        assert value.producer is not None
        nodes.append(value.producer)
        is_forked |= len(inputs) > 1
        if is_closed and not is_forked and len(nodes) > _MAX_SCALINGS:
            return
        for each in inputs:
            if each not in seen:
                seen.add(each)
                if (variables := _variables(each, lenient)) is not None:
                    frontier[each] = variables
                elif ends and not may_be_copies(ends[0], each):
                    return
                else:
                    ends.append(each)
        width = len(frontier) + len(ends)
        if width == 1 and (is_forked or not is_closed):
            limit = min(limit, len(nodes) + (_MAX_SCALINGS if is_closed else _MAX_STEPS))
            yield Curve(result, dict.fromkeys([*frontier, *ends], 1.0), list(nodes), is_forked)
        elif width > _MAX_WIDTH:
            return
    if len(ends) > 1 and not frontier and (ratios := copy_ratios(ends)):
        yield Curve(result, ratios, nodes, is_forked)


def _position(value: Value) -> int:
    return -1 if value.producer is None else value.producer.position


@dataclass(frozen=True)
class Formula:
    """A pattern that is a function of one value."""

    function: Function
    is_forked: bool
    is_closed: bool
    """Whether it forks at its argument itself, and not at some function of it."""
    has_clamps: bool

    @staticmethod
    def of(expr: Expr, variable: Expr) -> Formula | None:
        numbers: dict[Expr, int] = {variable: 0}
        steps: list[Instruction] = []
        parts = list(expr.walk())
        for part in reversed(parts):
            if part in numbers or isinstance(part, Number):
                continue
            if not isinstance(part, Call) or not part.is_formula:
                return None
            args = part.args or ()
            operands = tuple((a.value,) if isinstance(a, Number) else numbers[a] for a in args)
            steps.append(Instruction(part.ops[0], (), operands))
            numbers[part] = len(steps)
        has_clamps = any(step.op in _CLAMPING for step in steps)
        uses = parts.count(variable)
        is_nested = any(
            parts.count(part) * list(part.walk()).count(variable) == uses
            for part in parts[1:]
            if part != variable and parts.count(part) > 1
        )
        return Formula(tuple(steps), uses > 1, uses > 1 and not is_nested, has_clamps)
