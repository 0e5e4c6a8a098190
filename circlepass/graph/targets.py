"""The runtimes that a model can be meant for, and what each can run."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from circlepass.errors import UsageError
from circlepass.graph import kernels
from circlepass.graph.conditions import Condition, data, rows
from circlepass.graph.dtypes import DType
from circlepass.graph.model import Format
from circlepass.graph.node import Node
from circlepass.graph.operators import CIRCLE_ONLY, CUSTOM, names


def _dtypes(text: str) -> frozenset[DType]:
    return frozenset(DType[name.upper()] for name in text.split())


@dataclass(frozen=True, repr=False)
class Target:
    name: str
    types: str
    limits: str
    """Both are tables from `kernels`."""
    missing: frozenset[str] | None = None
    """The builtins that it lacks. None where it has only those in `types`."""
    overwrites_read_outputs: bool = False
    """It reuses the memory of a graph output once the last operator has read it."""

    def __repr__(self) -> str:
        return f"<target {self.name}>"

    @cached_property
    def _refused_types(self) -> dict[str, frozenset[DType]]:
        tabled = _dtypes(kernels.TABLED_TYPES)
        return {
            op: frozenset() if taken == "*" else tabled - _dtypes(taken)
            for ops, taken in rows(self.types)
            for op in ops
        }

    @cached_property
    def _limits(self) -> dict[str, list[tuple[Condition, str]]]:
        found: dict[str, list[tuple[Condition, str]]] = {}
        for ops, text in rows(self.limits):
            condition, _, what = text.partition(" -> ")
            for op in ops:
                found.setdefault(op, []).append((Condition(condition), what))
        return found

    def has(self, op: str) -> bool:
        """Whether it has a kernel for `op` at all."""
        if self.missing is None or op.startswith(CUSTOM):
            return op in self._refused_types
        return op not in self.missing

    def objection(self, node: Node) -> str | None:
        """Why it cannot run `node`, if it cannot. Nodes with one fault draw the same words."""
        if not self.has(node.op):
            return f"{self.name} has no {node.kind}"
        dtype = data(node).dtype
        if dtype in self._refused_types.get(node.op, ()):
            return f"{self.name} cannot run {node.kind} on {dtype.name.lower()}"
        for op in (node.op, "*"):
            for condition, what in self._limits.get(op, ()):
                if condition.holds(node):
                    return f"{self.name} cannot run {node.kind} {what}"
        return None


class _AnyTarget(Target):
    """Holds to LiteRT's limits only where no accelerator is likely to know better."""

    def has(self, op: str) -> bool:
        return True

    def objection(self, node: Node) -> str | None:
        objection = None if data(node).quantization else super().objection(node)
        return objection and objection.replace("any cannot", "no kernel can", 1)


TARGETS = {
    "litert": Target(
        "litert",
        kernels.LITERT_TYPES,
        kernels.LITERT_LIMITS,
        CIRCLE_ONLY | names(kernels.LITERT_MISSING),
    ),
    "onert": Target(
        "onert", kernels.ONERT_TYPES, kernels.ONERT_LIMITS, overwrites_read_outputs=True
    ),
    "micro": Target("micro", kernels.MICRO_TYPES, kernels.MICRO_LIMITS),
}

ANY_TARGET: Target = _AnyTarget("any", kernels.LITERT_TYPES, kernels.LITERT_LIMITS)
"""Every operator that the file format can hold, as luci assumes."""


def find_target(name: str | None, format: Format) -> Target:
    if name is None:
        return TARGETS["onert" if format == "circle" else "litert"]
    if name not in TARGETS:
        raise UsageError(f"unknown target {name!r}: choose from {', '.join(TARGETS)}")
    return TARGETS[name]
