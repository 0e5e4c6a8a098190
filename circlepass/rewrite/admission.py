"""Admits a patch if the guards find it safe, and the objective finds that it pays."""

from __future__ import annotations

from functools import partial

from circlepass.analysis.failure import MatchFailure
from circlepass.cost.features import features
from circlepass.cost.objective import Offer, Purpose
from circlepass.ir import Model
from circlepass.ops import has_unknown_version
from circlepass.rewrite.guards.float16 import check_float16
from circlepass.rewrite.guards.layers import check_layers
from circlepass.rewrite.guards.miscompiles import check_miscompiles
from circlepass.rewrite.guards.structure import check_structure
from circlepass.rewrite.guards.support import check_inlining, check_support
from circlepass.rewrite.legalizer import Legalizer
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Numbers, Pass, Rule, Stage
from circlepass.rewrite.shape_views import at_declared_sizes

_PURPOSES = {
    Stage.PREPARE: Purpose.EXPOSE,
    Stage.LOWER: Purpose.PREPARE,
    Stage.LEGALIZE: Purpose.LOWER,
}


class NoProgress(MatchFailure):
    """The patch is no step forward, and so no near miss either."""


class Admission:
    def __init__(self, model: Model, beyond_target: bool) -> None:
        """With `beyond_target`, a requested pass may bring in what the usual runtimes lack."""
        self._beyond_target = beyond_target
        self._first_sizes = {graph: len(graph) for graph in model.graphs}
        self.features = features(model.nodes())
        """The kinds of operator and the options that the model uses already."""

    def check(self, region: Region, owner: Pass, rule: Rule, legalizer: Legalizer) -> None:
        """Raise a MatchFailure unless the patch is to be applied."""
        context, root = region.patch.context, region.patch.root
        offer = self._offer(region, owner, rule)
        if rule.is_speculative and not context.objective.is_gain(offer.before, offer.after):
            raise NoProgress("it gains nothing")
        if Stage.PREPARE < rule.stage < Stage.LOWER and legalizer.would_undo(region):
            raise NoProgress("a lowering would undo it")
        beyond_target = owner.is_requested and self._beyond_target
        check_structure(region, rule)
        if rule.stage is Stage.LEGALIZE and root.subgraphs:
            check_inlining(region, rule, owner.is_requested)
        else:
            check_support(region, beyond_target)
        if offer.purpose is Purpose.LOWER and has_unknown_version(root):
            raise MatchFailure(f"version {root.version} of this operator is not known")
        is_stuck = offer.purpose is Purpose.LOWER and context.target.stops_at(root)
        if is_stuck and not (offer.is_requested or offer.is_needed):
            raise NoProgress("the target would not run the new form either")
        context.objective.check(offer)
        check_layers(region, rule, owner.is_requested)
        check_float16(region, rule, owner.is_requested)
        frees_the_cpu = rule.stage is Stage.PREPARE and context.target.leaves_to_cpu(root)
        curable = legalizer.curable_readers(region) if frees_the_cpu else ()
        check_miscompiles(region, beyond_target, curable)

    def _offer(self, region: Region, owner: Pass, rule: Rule) -> Offer:
        context = region.patch.context
        is_wanted = rule.only_on_request or rule.lossy
        before, after = region.costs(requantizes(region, rule))
        change = context.model, before.nodes, after.nodes, region.patch.replacements
        return Offer(
            before,
            after,
            Purpose.PREPARE if is_wanted else _PURPOSES.get(rule.stage, Purpose.SIMPLIFY),
            owner.name,
            owner.is_requested or owner.joins_default,
            self.features,
            self._first_sizes.get(context.graph, len(context.graph)) - len(context.graph),
            lambda: context.remembered(whole_time),
            partial(context.target.cost.arena_growth, *change),
        )


def requantizes(region: Region, rule: Rule) -> bool:
    return rule.numbers is Numbers.REQUANTIZED or region.patch.requantizes


def whole_time(context: Context) -> float:
    """The estimate for the graph at its declared sizes."""
    with at_declared_sizes(context.graph.nodes):
        return context.target.cost.total(context.graph.nodes)
