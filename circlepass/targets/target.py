"""What a target says of itself. tests/targets/ holds each against its runtime.

A table has lines of `OPERATORS: ...`. An indented line continues the one before it, and `*` stands
for every operator. ops/conditions.py has the words of a CONDITION.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Generic, TypeAlias, TypeVar

from circlepass.formats.spelling import check_spelling, option_names
from circlepass.ir import CUSTOM, DType, Model, Node
from circlepass.ir.model import Format
from circlepass.ir.wiring import Wiring
from circlepass.ops import Condition, data, rows
from circlepass.targets.cpu_time import cpu_time
from circlepass.wording import unknown

Test: TypeAlias = Callable[[Node, Wiring], object]
"""Whether a node has a form. It finds the node's neighbours through the wiring."""

PLAIN_COST = 1.0
"""Of an operator for which the target gives none. No form costs less."""

_PLAIN_CYCLES = 100
"""On an NPU, what counts as one plain operator."""

_TABLED = ("float32", "float16", "float64", "int8", "uint8", "int16", "int32", "int64", "bool")
"""Nothing is known, and so nothing objected, about any other type."""

_AS_IT_IS = Wiring()
_Verdict = TypeVar("_Verdict")


class Types:
    """Lines of `OPERATORS: the types of data that they take`, or `*` where that is not tabled."""

    def __init__(self, table: str = "") -> None:
        self.refused: dict[str, set[DType]] = {}
        for ops, text in rows(table):
            taken = _TABLED if text == "*" else text.split()
            for name in set(taken).difference(_TABLED):
                raise TypeError(unknown("type", name, _TABLED))
            for op in ops:
                check_spelling(op)
                self.refused[op] = {DType[name.upper()] for name in _TABLED if name not in taken}


class _Forms(Generic[_Verdict]):
    """Lines of `OPERATORS: CONDITION -> verdict`."""

    _read: Callable[[str], _Verdict]

    def __init__(self, table: str = "") -> None:
        self._tests: dict[str, list[tuple[Test, _Verdict]]] = {}
        for ops, text in rows(table):
            condition, arrow, verdict = text.partition(" -> ")
            if not arrow:
                raise TypeError(f"{text!r} lacks ' -> ' and a verdict")
            self.add(ops, self._read(verdict))(_as_test(Condition(condition), ops))

    def add(self, ops: Iterable[str], verdict: _Verdict) -> Callable[[Test], Test]:
        """A decorator, for a form that no condition can state."""

        def register(test: Test) -> Test:
            for op in ops:
                if op != "*":
                    check_spelling(op)
                self._tests.setdefault(op, []).append((test, verdict))
            return test

        return register

    @property
    def verdicts(self) -> set[_Verdict]:
        return {verdict for tests in self._tests.values() for _, verdict in tests}

    def concerns(self, op: str) -> bool:
        return op in self._tests or "*" in self._tests

    def of(self, node: Node, wiring: Wiring = _AS_IT_IS) -> list[_Verdict]:
        tests = (*self._tests.get(node.op, ()), *self._tests.get("*", ()))
        return [verdict for test, verdict in tests if test(node, wiring)]


def _as_test(condition: Condition, ops: list[str]) -> Test:
    for op in ops:
        if op != "*":
            check_spelling(op)
        condition.check_spelling(partial(option_names, op))
    return lambda node, _: condition.holds(node)


class Faults(_Forms[str]):
    """The verdict describes the form, as it follows the operator's name in a sentence."""

    _read = str

    def joined(self, other: Faults, remark: str = "") -> Faults:
        """These faults, and those of `other` with `remark` after each verdict."""
        both = Faults()
        for faults, suffix in ((self, ""), (other, remark)):
            for op, tests in faults._tests.items():
                for test, verdict in tests:
                    both.add([op], verdict + suffix)(test)
        return both


class Costs(_Forms[float]):
    """The verdict is what the form costs, counted in plain operators."""

    _read = float


@dataclass(frozen=True, repr=False, eq=False)
class Target:
    name: str
    types: Types = field(default_factory=Types)
    missing: Collection[str] | None = None
    """The builtins that it lacks. None where it has only those in `types`."""
    limits: Faults = field(default_factory=Faults)
    """What it refuses of the operators that it has."""
    miscompiles: Faults = field(default_factory=Faults)
    """What it accepts, and then computes wrongly or crashes on."""
    miscompiles_travel: Collection[str] = ()
    """The operators through which a change can bring about a miscompile further down."""
    costs: Costs = field(default_factory=Costs)
    time: Callable[[Node], float] = cpu_time
    """An estimate for one operator at its sizes, in a unit of the target's own."""
    merges: Test = lambda *_: False
    """Whether an operator becomes part of its reader, and so takes no time."""

    is_npu: bool = False
    """Its `time` is in cycles, and chooses among forms. To save a quarter, one may requantize."""
    fallback: Target | None = None
    """What runs the operators that it refuses. They are then slow, but no reason to fail."""
    before_quantizing: Target | None = None
    """What a float model is prepared for, if the target runs only integers."""
    resizes_inputs: bool = True
    uses_xnnpack: bool = False
    takes_one_partition: bool = False
    """It runs only the largest stretch of operators that it accepts, and leaves the rest."""
    needs_fixed_sizes: bool = False
    """Its miscompiles lie in a delegate that passes over a graph in which sizes are computed."""
    computes_in_float16: bool = False
    """It may do so although the tensors are float32."""
    verified_in: tuple[Target, ...] = ()
    """What runs its results in a check. A miscompile there would fail a model that is right."""
    runtime: str | None = None
    """Where a result is also run if the target is named, as `--runtime` calls it."""
    vela_configuration: str | None = None
    """The accelerator for which the report asks Vela."""
    default_for: Format | None = None
    """The files that are meant for it if no target is named. None once the user has chosen it."""
    secondary_targets: tuple[Target, ...] = ()
    """Other runtimes that such a file may meet, and in which it must not get worse."""
    is_litert: bool = True
    """It is LiteRT or a delegate of it, and so comes in LiteRT's releases."""
    older: tuple[Target, ...] = ()
    """Earlier releases that must run the result too. Their refusals count as its own."""
    reads_appended_weights: bool = True
    """Those that lie after the flatbuffer."""

    def __post_init__(self) -> None:
        for op in (*(self.missing or ()), *self.miscompiles_travel):
            check_spelling(op)

    def __repr__(self) -> str:
        return f"<target {self.name}>"

    @property
    def is_chosen(self) -> bool:
        """The user named it or its release, and so wants a model that runs there, at any size."""
        return self.default_for is None

    def with_miscompiles_of(self, other: Target) -> Target:
        return replace(
            self, miscompiles=self.miscompiles.joined(other.miscompiles, f", as {other.name} does")
        )

    def with_hidden_miscompiles(self, model: Model) -> Target:
        """Folding a SHAPE can bring a secondary target's miscompiles to light."""
        if not any(node.op == "SHAPE" for node in model.nodes()):
            return self
        return reduce(
            Target.with_miscompiles_of,
            (b for b in self.secondary_targets if b.needs_fixed_sizes),
            self,
        )

    def for_model(self, model: Model) -> Target:
        """Itself, unless `model` has yet to be quantized for it."""
        if self.before_quantizing is None:
            return self
        results = [value for node in model.nodes() for value in node.outputs]
        is_float = any(v.dtype.is_float for v in results) and not any(
            v.is_quantized for v in results
        )
        return self.before_quantizing if is_float else self

    def has(self, op: str) -> bool:
        """Whether it has a kernel for `op` at all."""
        if self.older and not all(each.has(op) for each in self.older if not op.startswith(CUSTOM)):
            return False
        if self.missing is None or op.startswith(CUSTOM):
            return op in self.types.refused
        return op not in self.missing

    def unsupported(self, node: Node, wiring: Wiring = _AS_IT_IS) -> str | None:
        """Why it cannot run `node`, if it cannot. Nodes with one fault draw the same words."""
        refusal = self._lacks(node, wiring)
        fault = refusal and self.fallback and self.fallback.fault(node, wiring)
        return f"{refusal}, and {fault}" if fault else refusal

    def fault(self, node: Node, wiring: Wiring = _AS_IT_IS) -> str | None:
        """Its refusal, or else that it may compute `node` wrongly."""
        wrongs = (
            f"{self.name} may miscompute {node.kind} {how}" for how in self.miscompiles.of(node)
        )
        return self.unsupported(node, wiring) or next(wrongs, None)

    def falls_back(self, node: Node) -> bool:
        """Whether it refuses `node`, which its fallback then runs rightly."""
        return bool(self.fallback and self._lacks(node) and not self.fallback.fault(node))

    def stops_at(self, node: Node) -> bool:
        """Whether it refuses `node`, and has no fallback that runs it."""
        return self._lacks(node) is not None and not self.falls_back(node)

    def _lacks(self, node: Node, wiring: Wiring = _AS_IT_IS) -> str | None:
        for each in () if node.is_custom else self.older:
            if refusal := each.unsupported(node):
                return refusal
        if not self.has(node.op):
            return f"{self.name} has no {node.kind}"
        dtype = data(node).dtype
        if dtype in self.types.refused.get(node.op, ()):
            return f"{self.name} cannot run {node.kind} on {dtype.name.lower()}"
        for what in self.limits.of(node, wiring):
            return f"{self.name} cannot run {node.kind} {what}"
        return None

    def leaves_to_cpu(self, node: Node) -> bool:
        """Whether `node` cuts the model in two, of which one part then leaves the target."""
        return self.takes_one_partition and self.unsupported(node) is not None

    def total_time(self, nodes: Iterable[Node], wiring: Wiring = _AS_IT_IS) -> float:
        return sum(self.time(node) for node in nodes if not self.merges(node, wiring))

    def cost(self, node: Node) -> float:
        cycles = self.time(node) if self.is_npu else 0
        return max([PLAIN_COST, cycles / _PLAIN_CYCLES, *self.costs.of(node)])
