"""A target is data: what is legal, its known miscompiles, a cost model, and a backend."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from circlepass.analysis.edges import is_edge
from circlepass.formats.spelling import check_spelling
from circlepass.ir import CUSTOM, DType, Model, Node
from circlepass.ir.model import Format
from circlepass.ir.wiring import Wiring
from circlepass.ops import data
from circlepass.targets.cost_model import CostModel
from circlepass.targets.tables import AS_IT_IS, Faults, Types


class InputSizes(Enum):
    """What a runtime does with the sizes that a file declares for its inputs."""

    RESIZABLE = auto()
    """A caller may resize an input, and tensors may take their sizes at run time."""
    COMPILED = auto()
    """It compiles for the declared sizes, but a caller may resize an input before that."""
    FIXED = auto()
    """Nothing can change them."""


@dataclass(frozen=True)
class Backend:
    """What runs or compiles a model for a target on this machine."""

    runtime: str | None = None
    """The runtime in which a result is checked too, as `--runtime` calls it."""
    accelerator: str | None = None
    """The configuration for which Vela compiles it."""


@dataclass(frozen=True, repr=False, eq=False)
class Target:
    name: str

    # What is legal.
    types: Types = field(default_factory=Types)
    missing: Collection[str] | None = None
    """The builtins that it lacks. None where it has only those in `types`."""
    limits: Faults = field(default_factory=Faults)
    """The forms that it does not support, of the operators that it has."""

    # What it gets wrong.
    miscompiles: Faults = field(default_factory=Faults)
    """The forms that it accepts, and then computes wrongly or crashes on."""
    miscompiles_travel: Collection[str] = ()
    """The operators through which a change can bring about a miscompile further down."""

    # How it runs a model.
    cost: CostModel = field(default_factory=CostModel)
    backend: Backend = Backend()
    input_sizes: InputSizes = InputSizes.RESIZABLE
    precision: DType = DType.FLOAT32
    """The narrowest type in which it may compute float32 tensors."""
    passes: Collection[str] = ()
    """The optional passes of passes/default.py that its default pipeline has."""

    # The other runtimes that a result meets.
    fallback: Target | None = None
    """The CPU that runs each operator that it does not support. Those are slow, but legal."""
    before_quantizing: Target | None = None
    """The target that a float model is prepared for, if this one runs only integers."""
    verified_in: tuple[Target, ...] = ()
    """The runtimes that check its results. A fault there would fail a model that is right."""
    secondary_targets: tuple[Target, ...] = ()
    """The runtimes in which a result must not get worse."""
    older: tuple[Target, ...] | None = None
    """The earlier releases that must run the result too. None unless it comes with LiteRT."""
    adapt: Callable[[Target, Model], Target] | None = None
    """This gives the target for a model that itself tells more of where it will run."""

    # What the user asked for.
    default_for: Format | None = None
    """The files that are meant for it if no target is named. None once the user has chosen it."""
    avoided: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        for op in (*(self.missing or ()), *self.miscompiles_travel):
            check_spelling(op)

    def __repr__(self) -> str:
        return f"<target {self.name}>"

    def with_miscompiles_of(self, other: Target) -> Target:
        joined = self.miscompiles.joined(other.miscompiles, f", as {other.name} does")
        return replace(self, miscompiles=joined)

    def avoiding(self, ops: frozenset[str]) -> Target:
        """This target, for a user who wants a result without `ops`."""
        fallback, floats = (
            each and each.avoiding(ops) for each in (self.fallback, self.before_quantizing)
        )
        return replace(
            self, avoided=ops, default_for=None, fallback=fallback, before_quantizing=floats
        )

    def adapted(self, model: Model) -> Target:
        return self.adapt(replace(self, adapt=None), model) if self.adapt else self

    def for_model(self, model: Model) -> Target:
        """This target, unless `model` has yet to be quantized for it."""
        if self.before_quantizing is None:
            return self
        results = [value for node in model.nodes() for value in node.outputs]
        has_floats = any(value.dtype.is_float for value in results)
        is_quantized = any(value.is_quantized for value in results)
        return self.before_quantizing if has_floats and not is_quantized else self

    def has(self, op: str) -> bool:
        """Whether the target has a kernel for `op` at all."""
        is_custom = op.startswith(CUSTOM)
        if op in self.avoided or not (is_custom or all(e.has(op) for e in self.older or ())):
            return False
        if self.missing is None or is_custom:
            return op in self.types.refused
        return op not in self.missing

    def unsupported(self, node: Node, wiring: Wiring = AS_IT_IS) -> str | None:
        """Why the target cannot run `node`. Nodes with one fault draw the same words."""
        reason = self._lacks(node, wiring)
        if reason and self.fallback and node.op not in self.avoided:
            fault = self.fallback.fault(node, wiring)
            return f"{reason}, and {fault}" if fault else reason
        return reason

    def fault(self, node: Node, wiring: Wiring = AS_IT_IS) -> str | None:
        """Why the target cannot run `node`, or else how it may compute it wrongly."""
        if reason := self.unsupported(node, wiring):
            return reason
        hows = self.miscompiles.of(node)
        return f"{self.name} may miscompute {node.kind} {hows[0]}" if hows else None

    def falls_back(self, node: Node) -> bool:
        """Whether `node` is unsupported, and the fallback runs it rightly."""
        return bool(self.fallback and self._lacks(node) and not self.fallback.fault(node))

    def stops_at(self, node: Node) -> bool:
        """Whether `node` is unsupported, and no fallback runs it."""
        return self._lacks(node) is not None and not self.falls_back(node)

    def leaves_to_cpu(self, node: Node) -> bool:
        """Whether `node` cuts the model in two, of which one part then leaves the target."""
        return False

    def fails_on(self, node: Node) -> bool:
        """Whether a model with `node` is of no use there, and so has nothing to lose."""
        return self.unsupported(node) is not None

    def allows_at_edge(self, node: Node) -> bool:
        """Whether `node` may stay on the CPU, since the interface keeps its types."""
        return self.falls_back(node) and is_edge(node)

    def _lacks(self, node: Node, wiring: Wiring = AS_IT_IS) -> str | None:
        if node.op in self.avoided:
            return f"you asked to avoid {node.kind}"
        older = () if node.is_custom else self.older or ()
        for each in older:
            if reason := each.unsupported(node):
                return reason
        if not self.has(node.op):
            return f"{self.name} has no {node.kind}"
        dtype = data(node).dtype
        if dtype in self.types.refused.get(node.op, ()):
            return f"{self.name} cannot run {node.kind} on {dtype.name.lower()}"
        for what in self.limits.of(node, wiring):
            return f"{self.name} cannot run {node.kind} {what}"
        return None
