"""Which operators of a model its target runs."""

from __future__ import annotations

from collections import Counter
from itertools import groupby
from typing import Any, NamedTuple

from circlepass.analysis.edges import is_edge
from circlepass.errors import MismatchError
from circlepass.ir import Model, Node
from circlepass.rewrite.legalizer import needs_quantizing
from circlepass.targets.target import Target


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
    return cpu.runtime if is_needed else None


def require_whole(model: Model, target: Target) -> None:
    """What `strict` asks for."""
    if target.for_model(model) is not target:
        raise MismatchError(f"strict, and {needs_quantizing(target)}")
    for node in model.nodes():
        if (refusal := target.unsupported(node)) and not _is_excused(node, target):
            raise MismatchError(f"strict, and {refusal}")


def _is_excused(node: Node, target: Target) -> bool:
    """The interface keeps its types, so an accelerator leaves these to the CPU."""
    if target.takes_one_partition:
        return node.op == "CAST" and (node.inputs[0].is_input or not node.output.users)
    return target.falls_back(node) and is_edge(node)
