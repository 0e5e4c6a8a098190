"""Checks that the format can hold a patch's new operators, and that the target runs them."""

from __future__ import annotations

from operator import gt

from circlepass.analysis.failure import MatchFailure
from circlepass.ir import Node
from circlepass.ops import CIRCLE_ONLY
from circlepass.ops.lowering import is_circle_only
from circlepass.rewrite.region import Region
from circlepass.targets.luci import ANY_TARGET


def check_support(region: Region, beyond_target: bool) -> None:
    """With `beyond_target`, a Circle file may get any operator at all."""
    for node in region.new_nodes:
        _check_node(region, node, beyond_target)


def _check_node(region: Region, node: Node, beyond_target: bool) -> None:
    context = region.patch.context
    is_circle, target = context.model.format == "circle", context.target
    if is_circle_only(node) and not is_circle:
        what = node.kind if node.op in CIRCLE_ONLY else "the shuffled weights format"
        advice = f"{what} exists only in Circle: run `circlepass convert` first"
        raise MatchFailure(advice, is_unsupported=True)
    is_beyond = is_circle and beyond_target and node.op not in target.avoided
    if is_beyond and (is_circle_only(node) or not target.has(node.op)):
        target = ANY_TARGET
    verified_in = target.verified_in if any(v.is_quantized for v in node.outputs) else ()
    for runtime in verified_in:
        reason = runtime.unsupported(node)
        if reason and reason not in map(runtime.unsupported, region.nodes):
            raise MatchFailure(f"{reason}, so it could not be checked", is_unsupported=True)
    reason = target.unsupported(node)
    if reason is None or node in region.patch.materialized:
        return
    had_no_kernel = (target.leaves_to_cpu(old) and target.fails_on(old) for old in region.nodes)
    if not target.fails_on(node) and any(had_no_kernel):
        return  # The CPU runs it, and could not run the old form.
    if target.falls_back(node) and (any(map(target.stops_at, region.nodes)) or gt(*region.times())):
        return
    # What the target could not run before the rewrite is no reason to refuse it.
    feeding = [each.producer for old in region.nodes for each in old.inputs if each.is_const]
    if reason not in [target.unsupported(old) for old in (*region.nodes, *feeding) if old]:
        raise MatchFailure(reason, is_unsupported=True)
