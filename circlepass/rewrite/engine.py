"""Runs passes over a model until none has anything left to do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import filterfalse

from circlepass.analysis.failure import MatchFailure
from circlepass.cost.features import features
from circlepass.cost.objective import Objective, TooLittleSaved
from circlepass.errors import CirclepassError, PassError
from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.change import Change
from circlepass.ir.copying import copy_model, reachable_graphs
from circlepass.ops import RECURRENT, ShapeError, settle_shapes
from circlepass.rewrite import surgery
from circlepass.rewrite.admission import Admission, NoProgress, requantizes
from circlepass.rewrite.guards.layers import requantizes_inputs
from circlepass.rewrite.guards.support import check_none_added, default_judge
from circlepass.rewrite.legalizer import Legalizer
from circlepass.rewrite.outcome import NearMiss, Outcome, Place, Rewrite, closest
from circlepass.rewrite.patch import Context, Patch
from circlepass.rewrite.region import Region
from circlepass.rewrite.resizing import Resizing
from circlepass.rewrite.rule import ModelPass, Pass, Rule, Stage
from circlepass.rewrite.second_forms import to_second_form
from circlepass.rewrite.sites import SiteLog
from circlepass.rewrite.size_checks import SIZE_CHECK
from circlepass.rewrite.worklist import RuleIndex, Worklist
from circlepass.targets.target import Target

_REWRITES_PER_NODE = 200
_REWRITES_PER_TENSOR = 1000
"""More than either means that rules undo each other."""
_LOOPS = RECURRENT | {"WHILE"}
"""Unrolled, each of these counts for all its steps."""


@dataclass(frozen=True)
class Settings:
    target: Target
    beyond_target: bool = False
    """A named pass may give a file operators that its usual runtimes lack."""
    stop_after: int | None = None
    explain: bool = False
    left_out: frozenset[Place] = frozenset()
    """Rewrites that have failed their check."""
    saves_bytes: bool = False
    """The file's size has a limit."""
    spares_cpu: bool = False
    """No rewrite may add to what the accelerator leaves to the CPU, even for a while."""
    on_rewrite: Callable[[Rewrite, Change | None], None] = field(default=lambda *_: None)
    """Hears of a patch just before it is applied, and of an edit, which has no Change, after."""


class _Stopped(Exception):
    """`stop_after` is reached."""


def rewrite(model: Model, passes: Sequence[Pass], settings: Settings) -> Outcome:
    """Change `model` in place. The same model, passes and settings give the same rewrites."""
    if not passes:
        return Outcome()
    if model.frozen:
        return Outcome(notes=[f"The model was left as it is: {model.frozen}."])
    objective = Objective(settings.target.default_for is None, settings.saves_bytes)
    settings = replace(settings, target=settings.target.adapted(model))
    return _Engine(model, passes, settings, objective).run()


class _Engine:
    def __init__(
        self, model: Model, passes: Sequence[Pass], settings: Settings, objective: Objective
    ) -> None:
        self._model, self._settings, self._outcome = model, settings, Outcome()
        self._passes, self._objective = passes, objective
        owners = {step: owner for owner in reversed(passes) for step in owner.steps}
        steps = dict.fromkeys(step for owner in passes for step in owner.steps)
        self._rules = [(owners[step], step) for step in steps if isinstance(step, Rule)]
        self._edits = [(owners[step], step) for step in steps if isinstance(step, ModelPass)]
        self._index = RuleIndex(self._rules)
        self._admission = Admission(model, settings.beyond_target)
        self._would_requantize: set[str] = set()
        self._all_named = all(each.is_requested for each in passes)
        self._budget = 1000 + _REWRITES_PER_NODE * sum(map(len, model.graphs))
        self._usable: dict[Graph, bool] = {}
        self._misses: dict[Graph, list[NearMiss]] = {}
        self._sites = SiteLog(self._outcome.sites)
        self._fruitless: set[Hashable] = set()
        self._replaced: Counter[Value] = Counter()
        self._resizing, self._probed_at = Resizing(), -1
        called = set(reachable_graphs(model.entry_graphs))
        self._root_graphs = [graph for graph in model.graphs if graph not in called]
        self._root_graphs += model.entry_graphs

    def run(self) -> Outcome:
        target = self._settings.target
        with suppress(_Stopped):
            self._serve(target)
            while name := next(filter(self._repays, sorted(self._would_requantize)), None):
                self._would_requantize.remove(name)
                self._objective = self._objective.letting_requantize(name)
                self._serve(target)
            while self._fix_sizes():
                self._probed_at = -1
                self._serve(target)
        self._update_graphs()
        if self._outcome.rewrites:
            self._model.drop_spare()
        misses = [each for graph in self._model.graphs for each in self._misses.get(graph, ())]
        self._outcome.misses = closest([each for each in misses if each.node.graph is not None])
        return self._outcome

    def _serve(self, target: Target) -> None:
        early = [each for each in self._rules if each[1].stage < Stage.LOWER]
        served: list[Target] = []
        # A model that loses its last quantized tensor is then meant for a quantizer.
        while (meant := target.for_model(self._model)) not in served:
            served.append(meant)
            self._settings = replace(self._settings, target=meant)
            self._settle(RuleIndex(early))
            if any(map(self._has_late_work, self._model.graphs)):
                self._settle(self._index)

    def _fix_sizes(self) -> bool:
        """Fix the input sizes that the target needs, or else enforce those that were relied on."""
        self._check_count()
        if self._resizing.fix_needed_sizes(self._retry_at_declared_sizes):
            return True
        if is_changed := self._resizing.add_size_checks():
            self._record(Rewrite(len(self._outcome.rewrites) + 1, SIZE_CHECK, "SizeCheck"))
        return is_changed

    def _retry_at_declared_sizes(self) -> None:
        """Sweep the operators that the target finds fault with, or that a rule has missed."""
        fault = self._settings.target.fault
        for graph in filter(self._is_usable, self._model.graphs):
            missed = {each.node for each in self._misses.get(graph, ())}
            self._sweep(graph, self._index, [n for n in graph.nodes if n in missed or fault(n)])

    def _repays(self, name: str) -> bool:
        """Try on a copy whether that pass saves enough of the whole model's time to requantize."""
        trial, target = copy_model(self._model), self._settings.target
        quiet = replace(self._settings, stop_after=None, on_rewrite=lambda *_: None)
        _Engine(trial, self._passes, quiet, self._objective.letting_requantize(name))._serve(target)
        # The casts at a float interface are the caller's choice, and would hide any saving.
        before, after = (
            target.cost.total(filterfalse(target.allows_at_edge, each.nodes()))
            for each in (self._model, trial)
        )
        return after <= (1 - self._objective.requantizing_gain) * before

    def _context_of(self, graph: Graph) -> Context:
        settings = self._settings
        return Context(self._model, graph, settings.target, settings.explain, self._objective)

    def _has_late_work(self, graph: Graph) -> bool:
        legalizer = Legalizer(self._index, self._context_of(graph))
        return self._is_usable(graph) and any(
            Stage.LOWER in self._index[node.op] or legalizer.chains(node) for node in graph.nodes
        )

    def _settle(self, index: RuleIndex) -> None:
        # A long pattern can be completed by a change far from its root, so sweeps repeat until
        # one finds nothing. That last sweep is also what makes a second run change nothing.
        self._edit([each for each in self._edits if not each[1].waits])
        self._probe_inputs()
        while True:
            count, known = len(self._outcome.rewrites), len(self._admission.features)
            with self._resizing.as_dynamic():
                self._sweep_all(index)
            is_stale = self._resizing.has_refused and count < len(self._outcome.rewrites)
            # What one graph has brought in, the graphs before it may now use too.
            is_stale |= len(self._admission.features) > known and len(self._model.graphs) > 1
            edited = self._edit(self._edits)
            if not self._probe_inputs() and not edited and not is_stale:
                return

    def _probe_inputs(self) -> bool:
        """Tell if rules can now rely on more sizes, as after a custom operator is resolved."""
        # Named passes take sizes at their word, as luci's do.
        if self._all_named or self._probed_at == len(self._outcome.rewrites):
            return False
        self._probed_at, entries = len(self._outcome.rewrites), set(self._model.entry_graphs)
        usable = [each for each in self._model.graphs if self._is_usable(each) and each in entries]
        return self._resizing.survey(self._model, self._settings.target, usable)

    def _sweep_all(self, index: RuleIndex) -> None:
        rewrites = self._outcome.rewrites
        swept: set[Graph] = set()
        while pending := [graph for graph in self._model.graphs if graph not in swept]:
            swept.update(pending)
            for graph in pending:
                count, first = -1, len(rewrites)
                while count < len(rewrites) and self._is_usable(graph):
                    count = len(rewrites)
                    self._sweep(graph, index, graph.nodes)
                if first < len(rewrites):  # What kept a call from being inlined may be gone.
                    missed = (m.node for misses in self._misses.values() for m in misses)
                    swept -= {node.graph for node in missed if graph in node.subgraphs}

    def _is_usable(self, graph: Graph) -> bool:
        if graph not in self._numbers:  # It has lost its last caller.
            return False
        if graph not in self._usable:
            self._usable[graph] = True
            try:
                settle_shapes(graph)
            except ShapeError as error:
                number = self._numbers[graph]
                self._outcome.notes.append(f"Subgraph {number} was left as it is: {error}.")
                self._usable[graph] = False
        return self._usable[graph]

    def _edit(self, edits: list[tuple[Pass, ModelPass]]) -> bool:
        changed = False
        for owner, edit in edits:
            if self._is_left_out(owner, edit):
                continue
            self._check_count()
            try:
                if edit.apply(self._model):
                    changed = True
                    if owner.changes_interface:
                        self._usable.clear()  # The shapes have to be settled again.
                    self._record(self._describe(owner, edit))
            except MatchFailure as miss:
                note = f"{owner.name} did not apply: {miss.reason}."
                self._outcome.notes += [note] * (note not in self._outcome.notes)
        self._edits = [each for each in self._edits if not (each in edits and each[1].once)]
        self._update_graphs()
        return changed

    def _sweep(self, graph: Graph, index: RuleIndex, nodes: list[Node]) -> None:
        self._context = self._context_of(graph)
        self._context.fruitless = self._fruitless
        self._legalizer = Legalizer(self._index, self._context)
        self._number = self._numbers[graph]
        self._admission.features |= features(graph.nodes)
        self._namer: surgery.Namer | None = None
        self._misses[graph] = []
        self._calls_changed = False
        worklist = Worklist(index, nodes)
        for node, stage in worklist:
            self._context.scratch.clear()
            is_chosen = stage is Stage.LEGALIZE
            rules = self._legalizer.chains(node) if is_chosen else index[node.op][stage]
            for owner, rule in rules:
                propose = partial(self._propose, owner, rule, node)
                is_trusted = rule.trusts_sizes or owner.is_requested
                if region := self._resizing.run_rule(self._context, node, is_trusted, propose):
                    worklist.push(self._apply(owner, rule, region))
                    break
        if self._calls_changed:
            self._update_graphs()

    def _propose(self, owner: Pass, rule: Rule, node: Node) -> Region | None:
        """The rule's first proposal that passes the guards."""
        site, refusal = None, None
        try:
            for proposal in rule.patches(self._context, node):
                if isinstance(proposal, Patch):
                    site = self._sites.found_by(proposal, self._number) or site
                verdict = (
                    proposal
                    if isinstance(proposal, MatchFailure)
                    else self._judge(owner, rule, proposal)
                )
                if isinstance(verdict, Region):
                    if site is not None:
                        site.state, site.reason = "rewritten", None
                    return verdict
                if verdict is not None:
                    refusal, verdict.__traceback__ = verdict.reason, None
                    miss = NearMiss(owner.name, self._number, node, verdict, owner.decomposes)
                    self._misses[self._context.graph].append(miss)
        except CirclepassError:
            raise
        except Exception as error:
            raise PassError(
                f"pass {owner.name} failed at {node.kind} {node.output.name!r}: "
                f"{type(error).__name__}: {error}"
            ) from error
        if site is not None and site.state != "rewritten":
            site.state, site.reason = "left" if refusal else "already_best", refusal
        return None

    def _judge(self, owner: Pass, rule: Rule, patch: Patch) -> Region | MatchFailure | None:
        if not patch.replacements:
            return None
        tensor = next(iter(patch.replacements))
        if self._is_left_out(owner, rule, self._number, tensor.name):
            return MatchFailure("the rewrite failed its check", tensor)
        region = None
        try:
            region = Region(patch)
            guards = partial(self._check, region, owner, rule)
            self._resizing.admit(region, rule, owner.is_requested, guards)
        except NoProgress:
            return None
        except MatchFailure as miss:
            if miss.by_secondary and to_second_form(patch):
                return self._judge(owner, rule, patch) or miss
            if region and (usual := default_judge(region)):
                patch.context = replace(patch.context, target=usual, memory={})
                return self._judge(owner, rule, patch) or miss
            if isinstance(miss, TooLittleSaved):
                self._would_requantize.add(owner.name)
            return miss
        return region

    def _check(self, region: Region, owner: Pass, rule: Rule) -> None:
        self._admission.check(region, owner, rule, self._legalizer)
        if self._settings.spares_cpu:
            check_none_added(region)

    def _is_left_out(
        self, owner: Pass, step: Rule | ModelPass, subgraph: int = 0, tensor: str | None = None
    ) -> bool:
        rule = owner.name, step.title
        return not self._settings.left_out.isdisjoint([rule, (*rule, subgraph, tensor)])

    def _apply(self, owner: Pass, rule: Rule, region: Region) -> list[Node]:
        self._check_count(max(self._replaced[old] for old in region.patch.replacements))
        record = self._describe(owner, rule)
        record.subgraph, record.tensor = self._number, next(iter(region.patch.replacements)).name
        olds, news = zip(*region.patch.replacements.items(), strict=True)
        record.requantizes = requantizes(region, rule) or requantizes_inputs(region)
        record.later_steps = region.patch.later_steps
        is_larger = region.added_bytes > self._objective.formula_bytes
        record.widens_weights = is_larger and rule.stage is Stage.LEGALIZE
        change = Change(region.nodes, olds, region.new_nodes, news, record.requantizes)
        self._record(record, change)
        self._sites.hand_on(region)
        if region.patch.root.op in _LOOPS and rule.stage is Stage.LEGALIZE:
            self._budget += _REWRITES_PER_NODE * len(region.new_nodes)
        self._calls_changed |= any(n.subgraphs for n in (*region.nodes, *region.new_nodes))
        self._namer = self._namer or surgery.Namer(self._context.graph)
        around = surgery.apply(region, self._namer, owner.name)
        for old in region.patch.replacements:
            self._replaced[old] += 1
            if old.producer is None:
                del self._replaced[old]  # It may now be a large constant that is soon to go.
        return around

    def _describe(self, owner: Pass, step: Rule | ModelPass) -> Rewrite:
        number = len(self._outcome.rewrites) + 1
        return Rewrite(number, owner.name, step.title, lossy=step.lossy)

    def _record(self, record: Rewrite, change: Change | None = None) -> None:
        self._outcome.rewrites.append(record)
        self._settings.on_rewrite(record, change)

    def _check_count(self, repeats: int = 0) -> None:
        rewrites = self._outcome.rewrites
        if self._settings.stop_after is not None and len(rewrites) >= self._settings.stop_after:
            raise _Stopped
        if len(rewrites) >= self._budget or repeats > _REWRITES_PER_TENSOR:
            names = ", ".join(sorted(Counter(each.pass_name for each in rewrites[-50:])))
            raise PassError(f"rewriting does not end: these passes keep firing: {names}")

    def _update_graphs(self) -> None:
        """Take in the graphs that new nodes call, and drop those that lost their last caller."""
        needed = dict.fromkeys(reachable_graphs(self._root_graphs))
        kept = [graph for graph in self._model.graphs if graph in needed]
        self._model.graphs = list(dict.fromkeys([*kept, *needed]))
        self._numbers = {graph: number for number, graph in enumerate(self._model.graphs)}
