"""Finds the cheapest chain of decompositions that ends in what the target runs.

It only chooses. The engine applies the first step like any rewrite, and then asks again for each
new operator.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from math import inf

from circlepass.analysis.edges import is_edge
from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.resizing import swapped
from circlepass.ir import Model, Node
from circlepass.rewrite.gain import CLEAR_GAIN
from circlepass.rewrite.guards import structure as guards
from circlepass.rewrite.outcome import NearMiss
from circlepass.rewrite.patch import Context, Patch
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Pass, Rule, Stage
from circlepass.rewrite.worklist import RuleIndex
from circlepass.targets.target import PLAIN_COST, Target
from circlepass.wording import counted

_LONGEST_CHAIN = 4
_STEP_COST = 1e-3
"""Of two chains to one form the shorter wins, so that none goes round in a circle."""


class Legalizer:
    def __init__(self, index: RuleIndex, context: Context) -> None:
        self._index, self._context, self._target = index, context, context.target

    def choices(self, node: Node) -> list[tuple[Pass, Rule]]:
        """The decompositions to try on `node`: the named ones, and then from the cheapest."""
        rules = self._rules(node)
        if not rules:
            return []
        with self._declared(node):
            is_refused = bool(self._target.unsupported(node))
            is_wrong = not is_refused and bool(self._target.miscompiles.of(node))
            own = inf if is_wrong else self._to_beat(node)
            rules = [
                (owner, rule) for owner, rule in rules if owner.is_requested or own > PLAIN_COST
            ]
            costs = {rule: self._cost(rule, node, _LONGEST_CHAIN, is_wrong) for _, rule in rules}
        # Where nothing helps a refused operator, the rules and the guards get to say why.
        tried = [
            (owner, rule)
            for owner, rule in rules
            if owner.is_requested or costs[rule] < own or (is_refused and costs[rule] == inf)
        ]
        return sorted(tried, key=lambda each: (not each[0].is_requested, costs[each[1]]))

    def can_mend(self, rule: Rule, node: Node) -> bool:
        """Whether `rule` may emit a node that the target refuses."""
        return self._is_seam(rule, node) or self._final_cost(node) < inf

    def can_cure(self, node: Node) -> bool:
        """Whether the target runs `node` wrongly, and would run another form of it."""
        is_wrong = self._target.miscompiles.of(node) and not self._target.unsupported(node)
        return bool(is_wrong and self.choices(node))

    def _is_seam(self, rule: Rule, node: Node) -> bool:
        return node.op in rule.materializations and self._target.takes_one_partition

    def would_undo(self, region: Region) -> bool:
        """Whether a decomposition would take a fusion's result apart, with nothing gained."""
        known = {node.op for node in region.nodes}
        if not any(self._gives_way(node) for node in region.new_nodes if node.op not in known):
            return False
        before, after = (sum(map(self._final_cost, n)) for n in (region.nodes, region.new_nodes))
        return after >= before

    def _gives_way(self, node: Node) -> bool:
        """To a decomposition that is named, or that the target runs faster."""
        rules = self._rules(node)
        own = self._to_beat(node) if rules else inf
        return any(
            self._cost(rule, node, _LONGEST_CHAIN) < (inf if owner.is_requested else own)
            for owner, rule in rules
            if owner.is_requested or PLAIN_COST < own < inf
        )

    def _rules(self, node: Node) -> Sequence[tuple[Pass, Rule]]:
        return self._index[node.op].get(Stage.LEGALIZE, ()) if node.outputs else ()

    def _declared(self, node: Node) -> AbstractContextManager[None]:
        """Costs and limits are those at the sizes that the file declares."""
        values = (*node.inputs, *node.outputs)
        return swapped({value: self._context.declared_shape(value) for value in values if value})

    def _own_cost(self, node: Node) -> float:
        return inf if self._target.stops_at(node) else self._target.cost(node)

    def _to_beat(self, node: Node) -> float:
        """Cycles are estimates, so a form that an NPU runs gives way only to a clear gain."""
        is_estimate = self._target.is_npu and not self._target.unsupported(node)
        return self._own_cost(node) * (CLEAR_GAIN if is_estimate else 1)

    def _final_cost(self, node: Node, steps: int = _LONGEST_CHAIN) -> float:
        """Of what `node` ends as, within so many steps."""
        own = self._to_beat(node)
        costs = [
            (not owner.is_requested, cost)
            for owner, rule in (self._rules(node) if steps else ())
            if owner.is_requested or own > PLAIN_COST
            if (cost := self._cost(rule, node, steps)) < (inf if owner.is_requested else own)
        ]
        return min(costs)[1] if costs else self._own_cost(node)

    def _cost(self, rule: Rule, node: Node, steps: int, shuns_miscompiles: bool = False) -> float:
        """Of the cheapest chain that begins with `rule`."""
        target = self._target
        for form in self._forms(rule, node):
            nodes = form.new_nodes
            # A guard may yet refuse the next step, which must not break a model that ran.
            if any(
                any(map(t, nodes)) and not t(node) for t in (target.unsupported, target.stops_at)
            ):
                continue
            if not (
                shuns_miscompiles
                and any(target.miscompiles.of(each, form.wiring) for each in nodes)
            ):
                rest = sum(
                    PLAIN_COST if self._is_seam(rule, each) else self._final_cost(each, steps - 1)
                    for each in nodes
                )
                return _STEP_COST + rule.surcharge + rest
        return inf

    def _forms(self, rule: Rule, node: Node) -> Iterator[Region]:
        for patch in rule.patches(self._context, node):
            if isinstance(patch, Patch) and patch.replacements:
                with suppress(MatchFailure):
                    guards.check_numbers(form := Region(patch), rule)
                    yield form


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
        return [] if target.falls_back(node) and is_edge(node) else [refusal]
    return [
        f"{target.name} may miscompute {node.kind} {what}" for what in target.miscompiles.of(node)
    ]
