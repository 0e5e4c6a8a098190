"""Keeps a model from getting worse in the other runtimes that its file may meet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from circlepass.graph import Buffer, Node, Value
from circlepass.graph.evaluate import EVALUABLE
from circlepass.graph.shapes.resizing import swapped
from circlepass.graph.targets import Target
from circlepass.graph.wiring import MANY_READERS, Wiring
from circlepass.rewrite.patch import Miss, Scene
from circlepass.rewrite.region import Region


class _Faults(NamedTuple):
    refusals: dict[Node, str]
    hazards: dict[Node, list[str]]
    """Of the nodes that are not refused."""


def check_bystanders(region: Region, wiring: Wiring, may_refuse: bool) -> None:
    """Raise a Miss if the patch brings a fault that was not there. `wiring` is after it."""
    scene = region.patch.scene
    if not scene.target.bystanders:
        return
    readers = [user for old in region.patch.replacements for user in old.users]
    readers += [user for v in region.read if len(v.users) <= MANY_READERS for user in v.users]
    around = [node for node in dict.fromkeys(readers) if node not in wiring.removed]
    try:
        for runtime in scene.target.bystanders:
            _check(region, runtime, wiring, around, may_refuse)
    except Miss:
        # A model that cannot run at all has nothing to lose.
        if not any(map(scene.target.objection, wiring.removed)):
            raise


def _check(
    region: Region, runtime: Target, wiring: Wiring, around: list[Node], may_refuse: bool
) -> None:
    scene = region.patch.scene
    after = _faults(runtime, [*region.new_nodes, *around], wiring)
    lead = _lead(scene, runtime)
    if not after.refusals and not after.hazards and lead is None:
        return
    before = _faults(runtime, [*wiring.removed, *around], Wiring())
    known = {what for found in before.hazards.values() for what in found}
    for node, found in after.hazards.items():
        for what in found:
            if what not in known:
                raise _miss(f"{runtime.name} miscomputes {node.kind} {what}", region)
    if not may_refuse and before.refusals.keys().isdisjoint(wiring.removed):
        for node, objection in after.refusals.items():
            if node not in before.refusals and not _folds_next(runtime, node, wiring):
                raise _miss(objection, region)
    if lead is not None:
        lead -= len(wiring.removed) + len(region.new_nodes)
        if lead <= 0 or before.refusals or after.refusals:
            nodes = [node for node in scene.graph.nodes if node not in wiring.removed]
            with swapped(scene.declared):
                lead = _measure_lead(runtime, nodes + region.new_nodes, wiring)
        if lead is not None and lead <= 0:
            raise _miss(f"{runtime.name} would then take an operator that it miscomputes", region)
        scene.memory[runtime] = lead


def _folds_next(runtime: Target, node: Node, wiring: Wiring) -> bool:
    """Whether `node` is left with only constants, and its readers can take one in its place."""
    if node.op not in EVALUABLE or not all(each.is_const for each in wiring.inputs(node) if each):
        return False
    result = node.output
    folded = Wiring({result: Value(result.dtype, result.shape, buffer=Buffer.of(b""))})
    return not _faults(runtime, result.users, folded).hazards


def _miss(fault: str, region: Region) -> Miss:
    reason = f"{fault}; --target {region.patch.scene.target.name} allows that"
    return Miss(reason, next(iter(region.patch.replacements)), is_unsupported=True)


def _faults(runtime: Target, nodes: Iterable[Node], wiring: Wiring) -> _Faults:
    faults = _Faults({}, {})
    for node in nodes:
        wired = wiring.wired(node)
        if objection := runtime.objection(wired):
            faults.refusals[node] = objection
        elif found := runtime.hazards.of(wired, wiring):
            faults.hazards[node] = found
    return faults


def _lead(scene: Scene, runtime: Target) -> int | None:
    """None unless the graph has hazards, and they are harmless because they stay on the CPU."""
    if runtime.takes_one_partition and runtime not in scene.memory:
        with swapped(scene.declared):
            lead = _measure_lead(runtime, scene.graph.nodes, Wiring())
        scene.memory[runtime] = lead if lead and lead > 0 else None
    return scene.memory.get(runtime)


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
    is_taken = {n: not (runtime.objection(wiring.wired(n)) or n.output.is_const) for n in nodes}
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
