"""Keeps a model from getting worse in its target, and in the other runtimes that it may meet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable

from circlepass.analysis.failure import MatchFailure
from circlepass.ir import Buffer, Node, Value
from circlepass.ir.constants import reads_only_constants
from circlepass.ir.wiring import MANY_READERS, Wiring
from circlepass.ops import EVALUABLE
from circlepass.rewrite.guards.partitions import Move, Partitions, dying_nodes
from circlepass.rewrite.region import Region
from circlepass.rewrite.shape_views import at_declared_sizes
from circlepass.targets.gpu.delegate import Delegate, Kernels
from circlepass.targets.target import Target

_REACH = 3
"""How many operators below a patch's readers a miscompile is followed."""
_CLEAR_GAIN = 0.5
_GPU_SPEEDUP = 100
"""No GPU gains this much. Work may go to the CPU only where this many times as much is saved."""


def check_miscompiles(region: Region, may_refuse: bool, curable: Collection[Node]) -> None:
    """Raise a MatchFailure if the patch brings a fault that was not there.

    With `may_refuse`, it is no fault that a secondary target does not support a form. Nor is a
    miscompile of the target in one of the `curable` readers.
    """
    target, wiring = region.patch.context.target, region.wiring
    read = [v for v in region.read if len(v.users) <= MANY_READERS or wiring.is_output(v)]
    readers = [user for value in (*region.patch.replacements, *read) for user in value.users]
    around = [node for node in dict.fromkeys(readers) if node not in wiring.removed]
    for runtime in (target, *target.verified_in):
        spared = [n for n in around if runtime is target and n in curable]
        if fault := _new_miscompile(region, runtime, [n for n in around if n not in spared]):
            raise _miss(fault, region)
    idle = [node for node in around if reads_only_constants(wiring.wired(node))]
    idle = [node for node in idle if target.leaves_to_cpu(wiring.wired(node))]
    if idle and (fault := _newly_unsupported(region, target, idle)):
        raise _miss(fault, region)
    delegates = (each for each in target.secondary_targets if isinstance(each, Delegate))
    if any(each.binds_read_outputs_last for each in delegates):
        _check_output_order(region)
    for runtime in target.secondary_targets:
        if isinstance(runtime, Delegate):
            fault = _loss_in_delegate(region, runtime, around, may_refuse)
        else:
            fault = _new_miscompile(region, runtime, around)
            fault = fault or (None if may_refuse else _newly_unsupported(region, runtime, around))
        if fault and not _is_needed(region):
            raise _miss(fault, region, by_secondary=True)


def _is_needed(region: Region) -> bool:
    """Whether the model does not run as it is, or runs wrongly where the user will run it."""
    target, removed = region.patch.context.target, region.wiring.removed
    is_wrong = target.default_for is None and _miscompiles(target, removed, Wiring())
    return bool(is_wrong) or any(map(target.fails_on, removed))


def _miss(fault: str, region: Region, by_secondary: bool = False) -> MatchFailure:
    value = next(iter(region.patch.replacements))
    return MatchFailure(fault, value, is_unsupported=True, by_secondary=by_secondary)


def _miscompiles(runtime: Target, nodes: Iterable[Node], wiring: Wiring) -> list[tuple[Node, str]]:
    """List the miscompiles among `nodes`. What a runtime leaves to the CPU is harmless."""
    return [
        (node, what)
        for node in nodes
        if runtime.miscompiles.concerns(node.op)
        for what in runtime.miscompiles.of(wiring.wired(node), wiring)
        if not runtime.leaves_to_cpu(wiring.wired(node))
    ]


def _reached(runtime: Target, around: list[Node], wiring: Wiring) -> list[Node]:
    """`around`, and the nodes below whose miscompiles may depend on them."""
    reached = dict.fromkeys(around)
    fresh = around
    for _ in range(_REACH):
        results = [node.output for node in fresh if node.op in runtime.miscompiles_travel]
        below = (user for value in results for user in value.users)
        fresh = [node for node in below if node not in reached and node not in wiring.removed]
        reached |= dict.fromkeys(fresh)
    return [*reached]


def _new_miscompile(region: Region, runtime: Target, around: list[Node]) -> str | None:
    wiring = region.wiring
    reached = _reached(runtime, around, wiring)
    if after := _miscompiles(runtime, [*region.new_nodes, *reached], wiring):
        before = _miscompiles(runtime, [*wiring.removed, *reached], Wiring())
        more = Counter(what for _, what in after) - Counter(what for _, what in before)
        for node, what in after:
            if what in more:
                return f"{runtime.name} miscomputes {node.kind} {what}"
    return None


def _newly_unsupported(region: Region, runtime: Target, around: list[Node]) -> str | None:
    wiring = region.wiring
    for node in (*region.new_nodes, *around):
        reason = runtime.unsupported(wiring.wired(node))
        if reason and not (node.graph is not None and runtime.unsupported(node)):
            if any(map(runtime.unsupported, wiring.removed)):
                return None
            if not _folds_next(runtime, node, wiring):
                return reason
    return None


def _folds_next(runtime: Target, node: Node, wiring: Wiring) -> bool:
    """Whether `node` is left with only constants, and its readers can take one in its place."""
    if node.op not in EVALUABLE or not all(each.is_const for each in wiring.inputs(node) if each):
        return False
    result = node.output
    folded = Wiring({result: Value(result.dtype, result.shape, buffer=Buffer.of(b""))})
    return not _miscompiles(runtime, result.users, folded)


def _loss_in_delegate(
    region: Region, runtime: Delegate, around: list[Node], may_refuse: bool
) -> str | None:
    """Only the partition that it takes matters, and only on backends where that can run today."""
    context, wiring = region.patch.context, region.wiring
    partitions = Partitions.of(context, runtime)
    sources = [each.producer for each in region.read if each.producer and not each.is_const]
    near = [n for n in (*_reached(runtime, around, wiring), *sources) if n not in wiring.removed]
    with at_declared_sizes(near):
        folding = {n for n in (*region.new_nodes, *around) if _folds_next(runtime, n, wiring)}
        move = partitions.after(region, near, folding)
    readers = {user for value in region.patch.replacements for user in value.users}
    if readers and readers <= folding and not region.new_nodes:
        return None  # The tables count on such a fold. The last of the chain is judged.
    # The target's own lowerings give way only to a delegate that runs most of the model.
    is_lowering = any(map(context.target.leaves_to_cpu, wiring.removed))
    steps = region.new_nodes if region.patch.root.subgraphs else []  # The CPU does all of them now.
    with at_declared_sizes([*move.before, *move.after]):
        for backend in runtime.backends:
            fault = _failure(backend, move, region)
            if fault and (may_refuse or (is_lowering and not partitions.takes_most(steps))):
                continue
            fault = fault or _miscompile_in_partition(backend, move, may_refuse)
            if not (fault or may_refuse or is_lowering):
                fault = _waiting_failure(backend, move, region)
            if fault and partitions.can_run(backend):
                return fault
        fault = None if may_refuse or is_lowering else _more_on_cpu(region, partitions, move)
    return fault if fault and any(map(partitions.can_run, runtime.backends)) else None


def _miscompile_in_partition(backend: Kernels, move: Move, may_refuse: bool) -> str | None:
    """A listed form may be right by luck, so only one at the same shapes may take its place."""

    def forms(nodes: list[Node], wiring: Wiring) -> list[tuple[Node, tuple[str, object]]]:
        wired = [wiring.wired(node) for node in nodes if backend.miscompiles.concerns(node.op)]
        return [
            (node, (what, may_refuse or frozenset(each.shape for each in node.inputs)))
            for node in wired
            for what in backend.miscompiles.of(node, wiring)
        ]

    if after := forms(move.after, move.new_view):
        before = forms(move.before, move.old_view)
        more = Counter(form for _, form in after) - Counter(form for _, form in before)
        for node, form in after:
            if form in more:
                return f"{backend.name} miscomputes {node.kind} {form[0]}"
    return None


def _failures(backend: Kernels, nodes: Iterable[Node], wiring: Wiring) -> Counter[str]:
    return Counter(
        f"{backend.name} fails on {node.kind} {what}"
        for node in map(wiring.wired, nodes)
        for what in backend.failures.of(node, wiring)
    )


def _failure(backend: Kernels, move: Move, region: Region) -> str | None:
    """What the target itself refuses does not count, since it is lowered next."""
    target, wiring = region.patch.context.target, region.wiring
    lasting = (node for node in move.after if not target.leaves_to_cpu(wiring.wired(node)))
    return next(iter(_failures(backend, lasting, wiring)), None)


def _waiting_failure(backend: Kernels, move: Move, region: Region) -> str | None:
    """Find a new failure among the CPU's operators. It does no harm yet, but blocks any later
    rewrite that would have it delegated, so it takes a clear gain."""
    if backend.is_fallback or not (new := _failures(backend, move.waiting, region.wiring)):
        return None
    before, after = region.times()
    more = new - _failures(backend, region.wiring.removed, Wiring())
    return next(iter(more), None) if after > _CLEAR_GAIN * before else None


def _more_on_cpu(region: Region, partitions: Partitions, move: Move) -> str | None:
    """Work that was on the CPU may take any form there. Work that was delegated has to stay so."""
    runtime, wiring = partitions.runtime, region.wiring
    if not (move.to_cpu and move.loses_delegated):
        return None
    if len(move.to_cpu) < len(move.from_cpu) and any(map(runtime.unsupported, wiring.removed)):
        return None  # Partitions have joined, and another may have become the largest.
    rise = runtime.cost.total(move.to_cpu) - runtime.cost.total(move.from_cpu)
    saved = runtime.cost.total(wiring.removed) - runtime.cost.total(region.new_nodes)
    if _GPU_SPEEDUP * rise <= max(saved, 0) and partitions.count_on_cpu:
        return None
    reasons = (runtime.unsupported(wiring.wired(node), wiring) for node in move.to_cpu)
    return next(filter(None, reasons), f"{runtime.name} would leave more work to the CPU")


def _check_output_order(region: Region) -> None:
    """MediaPipe's GPU runner hands out the outputs that an operator reads after all the others."""
    context = region.patch.context
    outputs = context.graph.outputs
    if len(outputs) < 2 or context.graph not in context.model.entry_graphs:
        return
    if any(node.subgraphs for node in region.nodes):
        return  # It cannot run a call, so such a model had no order there.
    gone, read = dying_nodes(region), {v for node in region.new_nodes for v in node.inputs}
    touched = {v for node in gone for v in (*node.inputs, *node.outputs)}.union(region.read)
    if not any(value.is_output for value in touched):
        return

    def will_be_read(output: Value) -> bool:
        new = region.patch.replacements.get(output, output)
        olds = [old for old, each in region.patch.replacements.items() if each is new]
        readers = (user for value in (new, *olds) for user in value.users)
        return new in read or any(user not in gone for user in readers)

    before, after = sorted(outputs, key=lambda v: bool(v.users)), sorted(outputs, key=will_be_read)
    # A model that does not even load has no order to lose.
    target, removed = context.target, region.wiring.removed
    cannot_load = any(target.unsupported(n) and not target.leaves_to_cpu(n) for n in removed)
    if before != after and not cannot_load:
        raise _miss("MediaPipe's GPU runner would give the outputs in another order", region, True)
