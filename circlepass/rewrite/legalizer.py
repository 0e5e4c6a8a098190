"""Finds the cheapest chain of lowerings that ends in what the target runs, as one patch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from circlepass.analysis.failure import MatchFailure
from circlepass.cost.cost import Cost
from circlepass.ir import Node
from circlepass.ops import completed
from circlepass.rewrite.guards.layers import requantizes_inputs
from circlepass.rewrite.guards.structure import check_numbers, check_structure
from circlepass.rewrite.patch import Context, Patch
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Numbers, Pass, Rule, Stage
from circlepass.rewrite.shape_views import at_declared_sizes
from circlepass.rewrite.worklist import RuleIndex

_LONGEST_CHAIN = 4


class _Lowered(NamedTuple):
    """The result of lowering one operator, with all the lowerings that then follow."""

    owner: Pass
    rule: Rule
    region: Region
    cost: Cost
    is_legal: bool


class Legalizer:
    def __init__(self, index: RuleIndex, context: Context) -> None:
        self._index, self._context = index, context
        self._target, self._objective = context.target, context.objective

    def chains(self, node: Node) -> list[tuple[Pass, Rule]]:
        """Return the rules to try on `node`, best first. Each one's patch holds a whole chain."""
        if not (rules := self._rules(node)):
            return []
        with at_declared_sizes([node]):
            choices = self._legal_lowerings(node, _LONGEST_CHAIN)
            chosen = {each.rule: each.owner for each in choices if self._beats(each, node)}
            is_unsupported = self._target.unsupported(node) is not None
        # Rules with no legal lowering come last, where they and the guards get to say why.
        legal = {lowered.rule for lowered in choices}
        for owner, rule in rules:
            if rule not in legal and (is_unsupported or owner.is_requested):
                chosen[rule] = owner
        ordered = sorted(chosen.items(), key=lambda each: not each[1].is_requested)
        return [(owner, _Chain(rule, self._index)) for rule, owner in ordered]

    def would_undo(self, region: Region) -> bool:
        """Whether a lowering could take a fusion's result apart again, with nothing gained."""
        known = {node.op for node in region.nodes}
        fresh = (node for node in region.new_nodes if node.op not in known)
        runnable = (node for node in fresh if not self._target.stops_at(node))
        choices = {node: self._better_lowerings(node, _LONGEST_CHAIN) for node in runnable}
        if not any(choices.values()) or any(map(self._target.stops_at, region.nodes)):
            return False
        # A guard may refuse the cheapest lowering, so the fusion has to pay with the dearest.
        time = self._target.cost.time
        after = sum(
            max((lowered.cost.time for lowered in choices.get(node, ())), default=time(node))
            for node in region.new_nodes
        )
        return after >= sum(map(time, region.nodes))

    def curable_readers(self, region: Region) -> set[Node]:
        """The readers that the target would miscompute after the patch, and can be lowered."""
        readers = {user for old in region.patch.replacements for user in old.users}
        wired = {reader: region.wiring.wired(reader) for reader in readers}
        return {
            reader
            for reader, node in wired.items()
            if self._target.miscompiles.of(node) and not self._target.unsupported(node)
            if self.chains(node)
        }

    def complete(self, rule: Rule, patch: Patch, steps: int = _LONGEST_CHAIN) -> None:
        """Lower each new node of `patch` in turn, within `steps` steps in all."""
        patch.requantizes = rule.numbers is Numbers.REQUANTIZED
        may_materialize = self._target.unsupported(patch.root) is not None
        nodes = Region(patch).new_nodes
        with _linked(patch, nodes):
            for node in nodes:
                is_conversion = may_materialize and node.op in rule.materializations
                if is_conversion and self._target.leaves_to_cpu(node):
                    patch.materialized.add(node)
                    continue
                for lowered in self._better_lowerings(node, steps - 1):
                    if self._may_follow(lowered):
                        _splice(patch, lowered)
                        break

    def _may_follow(self, lowered: _Lowered) -> bool:
        """A step that nothing needs is left for later if it has a drawback, and is judged alone."""
        is_needed = self._target.fault(lowered.region.patch.root) is not None
        if lowered.rule.lossy or (lowered.cost.has_error and not is_needed):
            return False
        try:
            check_structure(lowered.region, lowered.rule)
        except MatchFailure:
            return False
        return True

    def _rules(self, node: Node) -> Sequence[tuple[Pass, Rule]]:
        return self._index[node.op].get(Stage.LEGALIZE, ()) if node.outputs else ()

    def _better_lowerings(self, node: Node, steps: int) -> list[_Lowered]:
        return [each for each in self._legal_lowerings(node, steps) if self._beats(each, node)]

    def _legal_lowerings(self, node: Node, steps: int) -> list[_Lowered]:
        """List them best first. An operator that runs right and fast gets only requested ones."""
        target, rules = self._target, self._rules(node) if steps else ()
        if rules and not (target.fault(node) or target.cost.is_slow(node)):
            rules = [(owner, rule) for owner, rule in rules if owner.is_requested]
        choices = filter(None, (self._lowered(owner, rule, node, steps) for owner, rule in rules))
        legal = [lowered for lowered in choices if lowered.is_legal]
        rank = self._objective.rank
        return sorted(legal, key=lambda each: (not each.owner.is_requested, rank(each.cost)))

    def _beats(self, lowered: _Lowered, node: Node) -> bool:
        target = self._target
        if lowered.owner.is_requested:
            return True
        if target.falls_back(node) and not node.subgraphs:  # The time of a call is not known.
            return lowered.cost.time < target.cost.time(node)
        if target.fault(node):
            return True
        is_faster = self._objective.is_clear_gain(target.cost.time(node), lowered.cost.time)
        return is_faster and not lowered.cost.unsupported

    def _lowered(self, owner: Pass, rule: Rule, node: Node, steps: int) -> _Lowered | None:
        lowered = None
        for patch in rule.patches(self._context, node):
            if isinstance(patch, Patch) and patch.replacements:
                with suppress(MatchFailure):
                    check_numbers(Region(patch), rule)
                    self.complete(rule, patch, steps)
                    region = Region(patch)
                    cost = region.costs(patch.requantizes or requantizes_inputs(region))[1]
                    lowered = _Lowered(owner, rule, region, cost, self._is_legal(region))
                    if lowered.is_legal:
                        break
        return lowered

    def _is_legal(self, region: Region) -> bool:
        target = self._target
        nodes = (node for node in region.new_nodes if node not in region.patch.materialized)
        return not any(
            target.stops_at(node) or target.miscompiles.of(node, region.wiring) for node in nodes
        )


class _Chain(Rule):
    """A lowering whose patches come completed. In all else it is that lowering."""

    def __init__(self, first: Rule, index: RuleIndex) -> None:
        self._first, self._index = first, index
        self.materializations = first.materializations
        for trait in ("stage", "numbers", "lossy", "only_on_request", "shares", "trusts_sizes"):
            setattr(self, trait, getattr(first, trait))

    @property
    def title(self) -> str:
        return self._first.title

    def patches(self, context: Context, node: Node) -> Iterator[Patch | MatchFailure]:
        for offer in self._first.patches(context, node):
            if isinstance(offer, Patch) and offer.replacements:
                with suppress(MatchFailure):  # The guards then give the reason.
                    Legalizer(self._index, context).complete(self._first, offer)
            yield offer


@contextmanager
def _linked(patch: Patch, nodes: list[Node]) -> Iterator[None]:
    """Let the new values know their new readers for a while, since a fault can depend on those."""
    made = {value for node in nodes for value in node.outputs}
    for node in nodes:
        for value in made.intersection(node.inputs):
            value.users[node] = None
    try:
        yield
    finally:
        for value in made:
            value.users = {}


def _splice(patch: Patch, lowered: _Lowered) -> None:
    """Put `lowered` in the place of the new node of `patch` that it lowers."""
    step = lowered.region.patch
    made = {value for node in step.nodes for value in node.outputs}
    for old, new in step.replacements.items():
        if new in made:
            new.shape = completed(new.shape, old.shape)
            new.quantization = new.quantization or old.quantization
    place = patch.nodes.index(step.root)
    for node in patch.nodes[place + 1 :]:
        node.inputs = [step.replacements.get(value, value) for value in node.inputs]
    patch.nodes[place:place] = step.nodes
    patch.replacements = {
        old: step.replacements.get(new, new) for old, new in patch.replacements.items()
    }
    # A step may reach up through the graph, past where the first one had stopped.
    patch.boundary = (patch.boundary | step.boundary) - step.kept
    patch.kept |= step.kept
    patch.handled |= step.handled
    patch.materialized |= step.materialized
    patch.requantizes |= step.requantizes
    patch.later_steps += [(lowered.owner.name, lowered.rule.title), *step.later_steps]
