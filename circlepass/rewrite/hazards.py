"""Keeps a model from getting worse in its target, and in the other runtimes that it may meet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.resizing import swapped
from circlepass.ir import Buffer, Node, Value
from circlepass.ir.wiring import MANY_READERS, Wiring
from circlepass.ops import EVALUABLE
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region
from circlepass.targets.target import Target

_REACH = 3
"""How many operators below a patch's readers a hazard is followed."""


def check_hazards(region: Region, may_refuse: bool, is_curable: Callable[[Node], bool]) -> None:
    """Raise a MatchFailure if the patch brings a fault that was not there. With `may_refuse`, a
    bystander's refusal is none. Nor is the target's hazard in a reader that `is_curable`."""
    target, wiring = region.patch.context.target, region.wiring
    read = [v for v in region.read if len(v.users) <= MANY_READERS or wiring.is_output(v)]
    readers = [user for value in (*region.patch.replacements, *read) for user in value.users]
    around = [node for node in dict.fromkeys(readers) if node not in wiring.removed]
    for runtime in (target, *target.verified_in):
        spared = [n for n in around if runtime is target and is_curable(wiring.wired(n))]
        if fault := _new_hazard(region, runtime, [n for n in around if n not in spared]):
            raise _miss(fault, region)
    for runtime in target.bystanders:
        fault = (
            _new_hazard(region, runtime, around)
            or (not may_refuse and _new_refusal(region, runtime, around))
            or _exposed_hazard(region, runtime, around)
        )
        if fault:
            # A model that cannot run at all has nothing to lose.
            if any(map(target.refusal, wiring.removed)):
                return
            raise _miss(fault, region, by_bystander=True)


def _miss(fault: str, region: Region, by_bystander: bool = False) -> MatchFailure:
    value = next(iter(region.patch.replacements))
    return MatchFailure(fault, value, is_unsupported=True, by_bystander=by_bystander)


def _hazards(runtime: Target, nodes: Iterable[Node], wiring: Wiring) -> list[tuple[Node, str]]:
    """What a runtime leaves to the CPU is harmless."""
    return [
        (node, what)
        for node in nodes
        if runtime.hazards.concerns(node.op)
        for what in runtime.hazards.of(wiring.wired(node), wiring)
        if not (runtime.takes_one_partition and runtime.refusal(wiring.wired(node)))
    ]


def _new_hazard(region: Region, runtime: Target, around: list[Node]) -> str | None:
    wiring = region.wiring
    reached = dict.fromkeys(around)
    fresh = around
    for _ in range(_REACH):
        results = [node.output for node in fresh if node.op in runtime.hazards_travel]
        below = (user for value in results for user in value.users)
        fresh = [node for node in below if node not in reached and node not in wiring.removed]
        reached |= dict.fromkeys(fresh)
    if after := _hazards(runtime, [*region.new_nodes, *reached], wiring):
        before = _hazards(runtime, [*wiring.removed, *reached], Wiring())
        more = Counter(what for _, what in after) - Counter(what for _, what in before)
        for node, what in after:
            if what in more:
                return f"{runtime.name} miscomputes {node.kind} {what}"
    return None


def _new_refusal(region: Region, runtime: Target, around: list[Node]) -> str | None:
    wiring = region.wiring
    for node in (*region.new_nodes, *around):
        refusal = runtime.refusal(wiring.wired(node))
        if refusal and not (node.graph is not None and runtime.refusal(node)):
            if any(map(runtime.refusal, wiring.removed)):
                return None
            if not _folds_next(runtime, node, wiring):
                return refusal
    return None


def _folds_next(runtime: Target, node: Node, wiring: Wiring) -> bool:
    """Whether `node` is left with only constants, and its readers can take one in its place."""
    if node.op not in EVALUABLE or not all(each.is_const for each in wiring.inputs(node) if each):
        return False
    result = node.output
    folded = Wiring({result: Value(result.dtype, result.shape, buffer=Buffer.of(b""))})
    return not _hazards(runtime, result.users, folded)


def _exposed_hazard(region: Region, runtime: Target, around: list[Node]) -> str | None:
    """One that is harmless today, because the runtime takes another partition."""
    context, wiring = region.patch.context, region.wiring
    lead = _lead(context, runtime)
    if lead is None:
        return None
    lead -= len(wiring.removed) + len(region.new_nodes)
    touched = (*wiring.removed, *around, *region.new_nodes, *map(wiring.wired, around))
    if lead <= 0 or any(map(runtime.refusal, touched)):
        nodes = [node for node in context.graph.nodes if node not in wiring.removed]
        with swapped(context.declared):
            lead = _measure_lead(runtime, nodes + region.new_nodes, wiring)
    if lead is not None and lead <= 0:
        return f"{runtime.name} would then take an operator that it miscomputes"
    context.memory[runtime] = lead
    return None


def _lead(context: Context, runtime: Target) -> int | None:
    """None unless the graph has hazards, and they are harmless because they stay on the CPU."""
    if runtime.takes_one_partition and runtime not in context.memory:
        with swapped(context.declared):
            lead = _measure_lead(runtime, context.graph.nodes, Wiring())
        context.memory[runtime] = lead if lead and lead > 0 else None
    return context.memory.get(runtime)


def _measure_lead(runtime: Target, nodes: list[Node], wiring: Wiring) -> int | None:
    """By how many operators the largest partition is ahead of any that holds a hazard."""
    if not (hazardous := _hazards(runtime, nodes, wiring)):
        return None
    partitions = _partitions(runtime, nodes, wiring)
    sizes = Counter(partitions.values())
    unsafe = {partitions[node] for node, _ in hazardous}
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
