"""Checks that the format can hold a patch's new operators, and that the target runs them."""

from __future__ import annotations

from dataclasses import replace
from operator import gt

from circlepass.analysis.failure import MatchFailure
from circlepass.ir import Node
from circlepass.ir.copying import reachable_graphs
from circlepass.ops import CIRCLE_ONLY
from circlepass.ops.lowering import is_circle_only
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Rule
from circlepass.targets import find_target
from circlepass.targets.luci import ANY_TARGET
from circlepass.targets.target import Target


def check_support(region: Region, beyond_target: bool) -> None:
    """With `beyond_target`, a Circle file may get any operator at all."""
    # A call that is built anew, as a loop without its lists is, has new operators inside too.
    old, new = (
        reachable_graphs(graph for node in nodes for graph in node.subgraphs)
        for nodes in (region.nodes, region.new_nodes)
    )
    had = {node.op for graph in old for node in graph.nodes}
    inner = [node for graph in new for node in graph.nodes if node.op not in had] if old else []
    for node in (*region.new_nodes, *inner):
        _check_node(region, node, beyond_target)


def check_inlining(region: Region, rule: Rule, is_requested: bool) -> None:
    """A loop's steps may hold what its body held, but must leave fewer unsupported operators."""
    target, root = region.patch.context.target, region.patch.root
    inner = [node for graph in reachable_graphs(root.subgraphs) for node in graph.nodes]
    had = [*filter(None, map(target.unsupported, [root, *inner]))]
    left = []
    for node in filter(target.unsupported, region.new_nodes):
        if target.unsupported(node) not in had and not _runs_on_cpu(target, node):
            raise MatchFailure(str(target.unsupported(node)), is_unsupported=True)
        left += [node] * (node.op not in rule.materializations)
    if len(left) >= max(len(had), 1) and not (is_requested or root.op in target.avoided):
        raise MatchFailure(str(target.unsupported(left[-1])), is_unsupported=True)


def _runs_on_cpu(target: Target, node: Node) -> bool:
    return target.falls_back(node) or not target.fails_on(node)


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


def check_none_added(region: Region) -> None:
    """Refuse a patch that leaves more to the CPU, unless the target fails on what it removes."""
    target = region.patch.context.target
    if all(_runs_on_cpu(target, node) for node in region.wiring.removed):
        before, after = region.costs()
        if len(after.unsupported) > len(before.unsupported):
            raise MatchFailure("it would leave more operators to the CPU", is_unsupported=True)


def default_judge(region: Region) -> Target | None:
    """The default target, if the patch resolves a custom operator that neither target runs.

    Naming a target must not keep such an operator. What the target lacks or miscomputes of the
    builtins is then the legalizer's work, or else goes into the report.
    """
    context, root = region.patch.context, region.patch.root
    target, usual = context.target, find_target(None, context.model.format)
    customs = [n for n in (region.wiring.removed if root.subgraphs else [root]) if n.is_custom]
    if target.default_for or not any(target.fails_on(n) and usual.fails_on(n) for n in customs):
        return None
    return replace(usual, avoided=target.avoided, older=target.older).adapted(context.model)
