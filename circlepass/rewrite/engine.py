"""Runs passes over a model until none has anything left to do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from operator import gt

from circlepass.analysis.failure import MatchFailure
from circlepass.errors import CirclepassError, PassError
from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.change import Change
from circlepass.ir.copying import copy_model, reachable_graphs
from circlepass.ops import ShapeError, settle_shapes
from circlepass.rewrite import surgery
from circlepass.rewrite.gain import REQUANTIZING_GAIN, Requantizes, features
from circlepass.rewrite.guards import structure as guards
from circlepass.rewrite.guards.layers import requantizes_inputs
from circlepass.rewrite.legalizer import Legalizer
from circlepass.rewrite.outcome import NearMiss, Outcome, Place, Rewrite, closest
from circlepass.rewrite.patch import Context, Patch
from circlepass.rewrite.region import Region
from circlepass.rewrite.resizing import Resizing
from circlepass.rewrite.rule import ModelPass, Numbers, Pass, Rule, Stage
from circlepass.rewrite.second_forms import to_second_form
from circlepass.rewrite.sites import SiteLog
from circlepass.rewrite.size_checks import SIZE_CHECK
from circlepass.rewrite.worklist import RuleIndex, Worklist
from circlepass.targets.specialised import specialised
from circlepass.targets.target import Target

_REWRITES_PER_NODE = 200
_REWRITES_PER_TENSOR = 1000
"""More than either means that rules undo each other."""


@dataclass(frozen=True)
class Settings:
    target: Target
    beyond_target: bool = False
    """A named pass may give a file operators that its usual runtimes lack."""
    stop_after: int | None = None
    explain: bool = False
    requantizing: frozenset[str] = frozenset()
    """The passes that save the NPU enough cycles to requantize where they need not."""
    left_out: frozenset[Place] = frozenset()
    """Rewrites that have failed their check."""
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
    return _Engine(model, passes, settings).run()


class _Engine:
    def __init__(self, model: Model, passes: Sequence[Pass], settings: Settings) -> None:
        settings = replace(settings, target=specialised(settings.target, model))
        self._model, self._settings, self._outcome = model, settings, Outcome()
        self._passes = passes
        owners = {step: owner for owner in reversed(passes) for step in owner.steps}
        steps = dict.fromkeys(step for owner in passes for step in owner.steps)
        self._rules = [(owners[step], step) for step in steps if isinstance(step, Rule)]
        self._edits = [(owners[step], step) for step in steps if isinstance(step, ModelPass)]
        self._index = RuleIndex(self._rules)
        self._permits = guards.Permits(sizes={graph: len(graph) for graph in model.graphs})
        self._features = features(model.nodes())
        self._would_requantize: set[str] = set()
        self._all_named = all(each.is_requested for each in passes)
        self._budget = 1000 + _REWRITES_PER_NODE * sum(map(len, model.graphs))
        self._usable: dict[Graph, bool] = {}
        self._misses: dict[Graph, list[NearMiss]] = {}
        self._sites = SiteLog(self._outcome.sites)
        self._fruitless: set[Hashable] = set()
        self._replaced: Counter[Value] = Counter()
        self._spelt: Counter[tuple[Value, str]] = Counter()
        """How often a decomposition took apart the operator that gave a value."""
        self._resizing, self._probed_at = Resizing(), -1
        called = set(reachable_graphs(model.entry_graphs))
        self._root_graphs = [graph for graph in model.graphs if graph not in called]
        self._root_graphs += model.entry_graphs

    def run(self) -> Outcome:
        target = self._settings.target.with_hidden_miscompiles(self._model)
        with suppress(_Stopped):
            self._serve(target)
            while name := next(filter(self._repays, sorted(self._would_requantize)), None):
                self._would_requantize.remove(name)
                self._settings = self._requantizing(name)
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

    def _requantizing(self, name: str) -> Settings:
        return replace(self._settings, requantizing=self._settings.requantizing | {name})

    def _repays(self, name: str) -> bool:
        """Try on a copy whether that pass saves enough of the whole model's time to requantize."""
        trial, target = copy_model(self._model), self._settings.target
        quiet = replace(self._requantizing(name), stop_after=None, on_rewrite=lambda *_: None)
        _Engine(trial, self._passes, quiet)._serve(target)
        before, after = (target.total_time(each.nodes()) for each in (self._model, trial))
        return after <= (1 - REQUANTIZING_GAIN) * before

    def _has_late_work(self, graph: Graph) -> bool:
        legalizer = Legalizer(self._index, Context(self._model, graph, self._settings.target))
        return self._is_usable(graph) and any(
            Stage.LOWER in self._index[node.op] or legalizer.choices(node) for node in graph.nodes
        )

    def _settle(self, index: RuleIndex) -> None:
        # A long pattern can be completed by a change far from its root, so sweeps repeat until
        # one finds nothing. That last sweep is also what makes a second run change nothing.
        self._edit([each for each in self._edits if not each[1].waits])
        self._probe_inputs()
        while True:
            count, known = len(self._outcome.rewrites), len(self._features)
            with self._resizing.as_dynamic():
                self._sweep_all(index)
            is_stale = self._resizing.has_refused and count < len(self._outcome.rewrites)
            # What one graph has brought in, the graphs before it may now use too.
            is_stale |= len(self._features) > known and len(self._model.graphs) > 1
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
                count = -1
                while count < len(rewrites) and self._is_usable(graph):
                    count = len(rewrites)
                    self._sweep(graph, index, graph.nodes)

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
        self._context = Context(self._model, graph, self._settings.target, self._settings.explain)
        self._context.declared, self._context.fruitless = self._resizing.declared, self._fruitless
        self._legalizer = Legalizer(self._index, self._context)
        self._number = self._numbers[graph]
        self._features |= features(graph.nodes)
        self._namer: surgery.Namer | None = None
        self._misses[graph] = []
        self._calls_changed = False
        worklist = Worklist(index, nodes)
        for node, stage in worklist:
            self._context.scratch.clear()
            is_chosen = stage is Stage.LEGALIZE
            rules = self._legalizer.choices(node) if is_chosen else index[node.op][stage]
            for owner, rule in rules:
                propose = partial(self._propose, owner, rule, node)
                if rule.trusts_sizes or owner.is_requested:
                    region = self._resizing.trusting(self._context, node, propose)
                else:
                    region = self._resizing.assuming(self._context, propose)
                if region is not None:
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
        permits = replace(
            self._permits,
            features=self._features,
            may_requantize=owner.name in self._settings.requantizing,
        )
        if owner.is_requested:
            beyond = self._settings.beyond_target
            permits = replace(permits, is_requested=True, sizes={}, beyond_target=beyond)
        if rule.stage is Stage.LEGALIZE and self._settings.target.unsupported(patch.root):
            permits = replace(permits, is_interim=partial(self._legalizer.can_mend, rule))
        if rule.stage is Stage.PREPARE and self._settings.target.leaves_to_cpu(patch.root):
            permits = replace(permits, is_curable=self._legalizer.can_cure)
        try:
            region = Region(patch)
            if not self._is_progress(rule, region):
                return None
            self._resizing.check(region, partial(guards.check, region, rule, permits))
            self._resizing.admit(region, rule, owner.is_requested)
        except MatchFailure as miss:
            if miss.by_secondary and to_second_form(patch):
                return self._judge(owner, rule, patch) or miss
            if isinstance(miss, Requantizes):
                self._would_requantize.add(owner.name)
            return miss
        return region

    def _is_left_out(
        self, owner: Pass, step: Rule | ModelPass, subgraph: int = 0, tensor: str | None = None
    ) -> bool:
        rule = owner.name, type(step).__name__
        return not self._settings.left_out.isdisjoint([rule, (*rule, subgraph, tensor)])

    def _is_progress(self, rule: Rule, region: Region) -> bool:
        """A patch that is no step forward is no near miss either."""
        if rule.shrinks and len(region.new_nodes) >= len(region.nodes):
            return False
        if rule.saves_time and not gt(*self._resizing.times(region)):
            return False
        if not Stage.PREPARE < rule.stage < Stage.LOWER:
            return True
        # The legalizer counts on its cheapest form, which a guard may refuse every time.
        made = ((old, new.producer) for old, new in region.patch.replacements.items())
        is_futile = any(node and self._spelt[old, node.op] > 1 for old, node in made)
        return not (is_futile or self._legalizer.would_undo(region))

    def _apply(self, owner: Pass, rule: Rule, region: Region) -> list[Node]:
        self._check_count(max(self._replaced[old] for old in region.patch.replacements))
        record = self._describe(owner, rule)
        record.subgraph, record.tensor = self._number, next(iter(region.patch.replacements)).name
        olds, news = zip(*region.patch.replacements.items(), strict=True)
        declared, requantizes = self._resizing.declared, rule.numbers is Numbers.REQUANTIZED
        requantizes |= requantizes_inputs(region)
        change = Change(region.nodes, olds, region.new_nodes, news, declared, requantizes)
        record.requantizes = requantizes
        self._record(record, change)
        if rule.stage is Stage.LEGALIZE:
            self._spelt.update((old, region.patch.root.op) for old in olds)
        self._sites.hand_on(region)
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
        return Rewrite(number, owner.name, type(step).__name__, lossy=step.lossy)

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
