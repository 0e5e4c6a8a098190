"""The runtimes that a model can be meant for, and what each can run."""

from __future__ import annotations

from dataclasses import dataclass

from circlepass.errors import UsageError
from circlepass.graph.model import Format
from circlepass.graph.node import Node
from circlepass.graph.operators import CIRCLE_ONLY


@dataclass(frozen=True)
class Target:
    name: str
    missing: frozenset[str]

    def has(self, op: str) -> bool:
        """Whether it has a kernel for `op` at all."""
        return op not in self.missing and (not op.startswith("CUSTOM:") or self.name == "onert")

    def objection(self, node: Node) -> str | None:
        """Why it cannot run `node`, if it cannot."""
        return None if self.has(node.op) else f"{self.name} has no {node.kind}"


TARGETS = {
    "litert": Target("litert", CIRCLE_ONLY),
    "onert": Target("onert", frozenset({"INSTANCE_NORM"})),
    "micro": Target("micro", CIRCLE_ONLY | {"GELU", "POW"}),
}

ANY_TARGET = Target("any", frozenset())
"""Whatever the file format can hold, as luci assumes."""


def find_target(name: str | None, format: Format) -> Target:
    if name is None:
        return TARGETS["onert" if format == "circle" else "litert"]
    if name not in TARGETS:
        raise UsageError(f"unknown target {name!r}: choose from {', '.join(TARGETS)}")
    return TARGETS[name]
