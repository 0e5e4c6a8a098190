"""Keeps a model from getting worse in the other runtimes that its file may meet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.resizing import swapped
from circlepass.ir import Buffer, Node, Value
from circlepass.ir.wiring import MANY_READERS, Wiring
from circlepass.ops import EVALUABLE
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region
from circlepass.targets import Target


class _Faults(NamedTuple):
    refusals: dict[Node, str]
    hazards: dict[Node, list[str]]
    """Of the nodes that are not refused."""


def check_bystanders(region: Region, wiring: Wiring, may_refuse: bool) -> None:
    """Raise a MatchFailure if the patch brings a fault that was not there. `wiring` is after it."""
    context = region.patch.context
    if not context.target.bystanders:
        return
    readers = [user for old in region.patch.replacements for user in old.users]
    readers += [user for v in region.read if len(v.users) <= MANY_READERS for user in v.users]
    around = [node for node in dict.fromkeys(readers) if node not in wiring.removed]
    try:
        for runtime in context.target.bystanders:
            _check(region, runtime, wiring, around, may_refuse)
    except MatchFailure:
        # A model that cannot run at all has nothing to lose.
        if not any(map(context.target.refusal, wiring.removed)):
            raise


def _check(
    region: Region, runtime: Target, wiring: Wiring, around: list[Node], may_refuse: bool
) -> None:
    context = region.patch.context
    after = _faults(runtime, [*region.new_nodes, *around], wiring)
    lead = _lead(context, runtime)
    if not after.refusals and not after.hazards and lead is None:
        return
    before = _faults(runtime, [*wiring.removed, *around], Wiring())
    known = {what for found in before.hazards.values() for what in found}
    for node, found in after.hazards.items():
        for what in found:
            if what not in known:
                raise _miss(f"{runtime.name} miscomputes {node.kind} {what}", region)
    if not may_refuse and before.refusals.keys().isdisjoint(wiring.removed):
        for node, refusal in after.refusals.items():
            if node not in before.refusals and not _folds_next(runtime, node, wiring):
                raise _miss(refusal, region)
    if lead is not None:
        lead -= len(wiring.removed) + len(region.new_nodes)
        if lead <= 0 or before.refusals or after.refusals:
            nodes = [node for node in context.graph.nodes if node not in wiring.removed]
            with swapped(context.declared):
                lead = _measure_lead(runtime, nodes + region.new_nodes, wiring)
        if lead is not None and lead <= 0:
            raise _miss(f"{runtime.name} would then take an operator that it miscomputes", region)
        context.memory[runtime] = lead


def _folds_next(runtime: Target, node: Node, wiring: Wiring) -> bool:
    """Whether `node` is left with only constants, and its readers can take one in its place."""
    if node.op not in EVALUABLE or not all(each.is_const for each in wiring.inputs(node) if each):
        return False
    result = node.output
    folded = Wiring({result: Value(result.dtype, result.shape, buffer=Buffer.of(b""))})
    return not _faults(runtime, result.users, folded).hazards


def _miss(fault: str, region: Region) -> MatchFailure:
    reason = f"{fault}; --target {region.patch.context.target.name} allows that"
    return MatchFailure(reason, next(iter(region.patch.replacements)), is_unsupported=True)


def _faults(runtime: Target, nodes: Iterable[Node], wiring: Wiring) -> _Faults:
    faults = _Faults({}, {})
    for node in nodes:
        wired = wiring.wired(node)
        if refusal := runtime.refusal(wired):
            faults.refusals[node] = refusal
        elif found := runtime.hazards.of(wired, wiring):
            faults.hazards[node] = found
    return faults


def _lead(context: Context, runtime: Target) -> int | None:
    """None unless the graph has hazards, and they are harmless because they stay on the CPU."""
    if runtime.takes_one_partition and runtime not in context.memory:
        with swapped(context.declared):
            lead = _measure_lead(runtime, context.graph.nodes, Wiring())
        context.memory[runtime] = lead if lead and lead > 0 else None
    return context.memory.get(runtime)


def _measure_lead(runtime: Target, nodes: list[Node], wiring: Wiring) -> int | None:
    """By how many operators the largest partition is ahead of any that holds a hazard."""
    suspects = [node for node in nodes if runtime.hazards.of(wiring.wired(node), wiring)]
    if not (hazardous := _faults(runtime, suspects, wiring).hazards):
        return None
    partitions = _partitions(runtime, nodes, wiring)
    sizes = Counter(partitions.values())
    unsafe = {partitions[node] for node in hazardous}
    # Of two that are as large, the earlier is taken.
    (safe_size, earlier), (size, later) = (
        max(((sizes[each], -each) for each in group), default=(0, 0))
        for group in (sizes.keys() - unsafe, unsafe)
    )
    return safe_size - size + (earlier > later)


def _partitions(runtime: Target, nodes: list[Node], wiring: Wiring) -> dict[Node, int]:
    """The runtime and the CPU take turns, each running all that is ready. The number of the turn,
    for each node that the runtime accepts."""
    is_taken = {n: not (runtime.refusal(wiring.wired(n)) or n.output.is_const) for n in nodes}
    turns: dict[Node, int] = {}
    pending = nodes[::-1]
    while pending:
        node = pending[-1]
        sources = [value.producer for value in wiring.inputs(node) if value.producer]
        if waiting := [each for each in sources if each not in turns]:
            pending += waiting
            continue
        turn = max((turns[each] for each in sources), default=0)
        turns[pending.pop()] = turn + (turn + (is_taken[node] != is_taken[nodes[0]])) % 2
    return {node: turn for node, turn in turns.items() if is_taken[node]}
