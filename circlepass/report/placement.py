"""Which operators of a model its target runs, and what a user can do about the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse, groupby
from typing import Literal, NamedTuple, TypeAlias

from circlepass.errors import MismatchError
from circlepass.ir import DYNAMIC, Model, Node
from circlepass.ops import ShapeError, inferred_shapes, settle_shapes
from circlepass.rewrite import Pass, Rule
from circlepass.rewrite.assumed_sizes import RESIZABLE
from circlepass.rewrite.outcome import NearMiss
from circlepass.rewrite.registry import builtin_passes, is_default
from circlepass.targets import named_target
from circlepass.targets.target import Target
from circlepass.wording import counted

Effect: TypeAlias = Literal["stops", "miscomputed", "on_cpu", "at_edge", "avoided"]
RUNS = {
    "no": "no",
    "once_quantized": "once quantized",
    "wrongly": "maybe wrongly",
    "partly": "partly on the CPU",
    "yes": "yes",
}
"""How well a target runs a model, from worst to best: as JSON says it, and as text does."""
_OUTCOMES = {"stops": "no", "miscomputed": "wrongly", "on_cpu": "partly"}
_QUANTIZE = "runs only integers: use `circlepass quantize`, or another quantizer and a second run"


@dataclass(frozen=True)
class Fault:
    """Operators of one kind that the target refuses or miscomputes for one reason."""

    operator: str
    reason: str
    effect: Effect
    count: int


class Stretch(NamedTuple):
    """Operators in a row that the target all runs, or all refuses."""

    is_run: bool
    kinds: Counter[str]


def _is_well_formed(node: Node) -> bool:
    try:
        inferred_shapes(node)
    except ShapeError:
        return False
    return True


class Placement:
    """What a target makes of a model, in the state that the model has now."""

    def __init__(self, model: Model, target: Target) -> None:
        self.model, self.target, self._target = model, target, target.for_model(model)
        self._needs_quantizing = self._target is not target
        self.malformed = {*filterfalse(_is_well_formed, model.nodes())}
        """The tables of miscompiles and times take an operator's operands for granted."""
        self._found = [(node, *each) for node in model.nodes() for each in self._faults(node)]
        counts = Counter((node.kind, reason, effect) for node, reason, effect in self._found)
        self.faults = [Fault(*key, count) for key, count in counts.items()]
        outcomes = {_OUTCOMES.get(each.effect, "yes") for each in self.faults}
        outcomes.add("once_quantized" if self._needs_quantizing else "yes")
        self.runs = next(each for each in RUNS if each in outcomes)
        self._left = [each for each in self._found if each[2] != "at_edge"]
        self.left = {node: reason for node, reason, _ in self._left}
        """The operators that are in the way, each with one of its faults."""
        self.faulty = {node for node, _, _ in self._found}
        """These are the same, and those at the edges."""

    @staticmethod
    def settled(model: Model, target: Target) -> Placement:
        """Infer the shapes first, on which the faults depend."""
        for graph in () if model.frozen else model.entry_graphs:
            with suppress(ShapeError):
                settle_shapes(graph)
        return Placement(model, target)

    def _faults(self, node: Node) -> list[tuple[str, Effect]]:
        target = self._target
        if (reason := target.unsupported(node)) is None:
            start = f"{target.name} may miscompute {node.kind}"
            ways = () if node in self.malformed else target.miscompiles.of(node)
            return [(f"{start} {how}", "miscomputed") for how in ways]
        if node.op in target.avoided:
            return [(reason, "avoided")]
        if target.allows_at_edge(node):
            return [(reason, "at_edge")]
        is_left = target.leaves_to_cpu(node) and not named_target("litert").unsupported(node)
        return [(reason, "on_cpu" if is_left or target.falls_back(node) else "stops")]

    @property
    def has_estimate(self) -> bool:
        """Whether the target's cost model prices every operator where it will run."""
        unpriced = {"stops"} if self._target.fallback else {"stops", "on_cpu"}
        is_known = not (self._needs_quantizing or self.malformed)
        return is_known and unpriced.isdisjoint(f.effect for f in self.faults)

    def stretches(self) -> list[Stretch]:
        refused = {node for node, _, effect in self._found if effect != "miscomputed"}
        groups = groupby(self.model.nodes(), lambda n: not (self._needs_quantizing or n in refused))
        return [Stretch(is_run, Counter(node.kind for node in nodes)) for is_run, nodes in groups]

    def require_whole(self) -> None:
        """Raise unless the target runs all but the edges, as `strict` demands."""
        reasons = [f"{self._target.name} {_QUANTIZE}"] * self._needs_quantizing
        for reason in reasons + [r for _, r, effect in self._left if effect != "miscomputed"]:
            raise MismatchError(f"strict, and {reason}")

    def obstacles(self, misses: Sequence[NearMiss]) -> list[str]:
        """A sentence for each fault that is left, with the reason if a lowering gave one."""
        telling = (m for m in reversed(misses) if m.is_decomposition or m.miss.reason == RESIZABLE)
        why = {each.node: each.reason for each in telling}
        found = Counter((fault, why.get(node)) for node, fault, _ in self._left)
        return [f"{self._target.name} {_QUANTIZE}."] * self._needs_quantizing + [
            f"{fault} ({counted(count, 'operator')} left{f': {reason}' if reason else ''})."
            for (fault, reason), count in found.items()
        ]

    def advice(
        self, passes: Sequence[Pass], misses: Sequence[NearMiss], explain: bool
    ) -> Iterator[str]:
        """What the user can do about the obstacles and near misses, beyond adding an option."""
        left = [*self.left]
        sizes = [v.dims for m in misses if explain for v in (*m.node.inputs, *m.node.outputs)]
        dynamic = [v for v in self.model.main.inputs if DYNAMIC in v.dims]
        if dynamic and not left and any(DYNAMIC in shape for shape in sizes):
            shape = ",".join("N" if n == DYNAMIC else str(n) for n in dynamic[0].dims)
            yield (
                "Dynamic sizes may be in the way. If your app uses only one size, give it for "
                f"each input, as in `--input-shape {dynamic[0].name}={shape}`."
            )
        if left and all(each.is_requested for each in passes):
            yield "Only the passes that you named ran. With `--also`, not `--pass`, the rest run."
            return
        ran, ops = {each.name for each in passes}, {node.op for node in left}
        for entry in builtin_passes().values() if left else ():
            roots = {op for s in entry.steps if isinstance(s, Rule) for op in s.roots or ()}
            is_skipped = entry.name not in ran and is_default(entry, self._target)
            if is_skipped and entry.decomposes and not ops.isdisjoint(roots):
                yield f"Leaving out `--skip {entry.name}` may help."
        if any(node.is_custom for node in left):
            yield "Your app must register each custom operator, or link the Flex delegate for Flex."
        if not all(node.is_custom for node in left):
            yield "Where no option helps, replace the operator in the source model and export it."


def fallback_runtime(model: Model, target: Target) -> str | None:
    """Where to try what an NPU leaves to the CPU, if the whole model can run there."""
    cpu = target.fallback
    if cpu is None or target.for_model(model) is not target or any(map(cpu.fault, model.nodes())):
        return None
    is_needed = any(target.unsupported(n) and not target.allows_at_edge(n) for n in model.nodes())
    return cpu.backend.runtime if is_needed else None
