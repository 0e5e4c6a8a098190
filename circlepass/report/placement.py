"""Which operators of a model its target runs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from circlepass.analysis.edges import is_edge
from circlepass.errors import MismatchError
from circlepass.ir import Model, Node
from circlepass.rewrite.outcome import NearMiss
from circlepass.targets.target import Target
from circlepass.wording import counted


class Stretch(NamedTuple):
    """Operators in a row that the target all runs, or all refuses."""

    is_run: bool
    kinds: Counter[str]


def stretches(model: Model, target: Target) -> list[Stretch]:
    groups = groupby(model.nodes(), lambda node: target.unsupported(node) is None)
    return [Stretch(is_run, Counter(node.kind for node in nodes)) for is_run, nodes in groups]


def cannot_run(model: Model, target: Target) -> list[dict[str, Any]]:
    found = Counter((node.kind, target.unsupported(node)) for node in model.nodes())
    return [
        {"operator": kind, "count": count, "reason": reason}
        for (kind, reason), count in found.items()
        if reason is not None
    ]


def fallback_runtime(model: Model, target: Target) -> str | None:
    """Where to try what an NPU leaves to the CPU, if the whole model can run there."""
    cpu = target.fallback
    if cpu is None or target.for_model(model) is not target or any(map(cpu.fault, model.nodes())):
        return None
    is_needed = any(target.unsupported(node) and not is_edge(node) for node in model.nodes())
    return cpu.backend.runtime if is_needed else None


def require_whole(model: Model, target: Target) -> None:
    """What `strict` asks for."""
    if target.for_model(model) is not target:
        raise MismatchError(f"strict, and {needs_quantizing(target)}")
    for node in model.nodes():
        if (refusal := target.unsupported(node)) and not target.allows_at_edge(node):
            raise MismatchError(f"strict, and {refusal}")


def obstacles(model: Model, target: Target, misses: Sequence[NearMiss]) -> list[str]:
    """A sentence for each fault that is left, with the reason if a decomposition gave one."""
    reasons = {each.node: each.miss.reason for each in reversed(misses) if each.is_decomposition}
    meant = target.for_model(model)
    found = Counter((f, reasons.get(node)) for node in model.nodes() for f in _faults(meant, node))
    return [f"{needs_quantizing(target)}."] * (meant is not target) + [
        f"{fault} ({counted(count, 'operator')} left{f': {reason}' if reason else ''})."
        for (fault, reason), count in found.items()
    ]


def needs_quantizing(target: Target) -> str:
    return f"{target.name} runs only integers: quantize this model, and then optimize it again"


def _faults(target: Target, node: Node) -> list[str]:
    if refusal := target.unsupported(node):
        return [] if target.falls_back(node) and target.allows_at_edge(node) else [refusal]
    return [
        f"{target.name} may miscompute {node.kind} {what}" for what in target.miscompiles.of(node)
    ]
