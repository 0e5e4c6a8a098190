"""Puts a new form in the place of a recognised norm, where that is a gain."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

from circlepass.analysis.axes import flat
from circlepass.analysis.moments import CENTRED, ELEMENTWISE
from circlepass.analysis.norms import ROOTS, Norm, read_norms
from circlepass.ir import DType, Node, Value
from circlepass.ops import VIEWS, ShapeError
from circlepass.passes.common.norm_forms import Statistics, elements
from circlepass.passes.common.views import reshaped
from circlepass.rewrite import MatchFailure, Patch, Rule, Stage, require
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Numbers, as_miss

Form: TypeAlias = "Callable[[Patch, Norm, Statistics], Value]"
"""Builds the norm's result in the shape of its x, without the activation."""

_COSTS = {"DIV": 1.5, "POW": 4, "SQUARED_DIFFERENCE": 1.25, "TRANSPOSE": 2}
"""The time for each element, where a MUL takes 1. Views cost nothing."""


class NormRule(Rule):
    """Replaces the norms that it `accepts` by the first of its `forms` that is a gain."""

    roots = ROOTS
    stage = Stage.RECOGNISE
    numbers = Numbers.QUANTIZED  # A norm is recognised only in floats, but float64 is one of them.
    shares = True
    counts_sites = False
    of_one_place = False

    def accepts(self, norm: Norm) -> bool:
        raise NotImplementedError

    def forms(self, context: Context) -> Sequence[Form]:
        raise NotImplementedError

    def is_gain(self, region: Region, norm: Norm) -> bool:
        """Whether it leaves no more operators and no more work, and less of one of them."""
        dying = region.nodes.keys() - region.surviving
        saved = len(dying) - len(region.new_nodes)
        before, after = _work(dying, norm), _work(region.new_nodes, norm)
        return saved >= 0 and after < before * (1.001 if saved else 0.98)

    def patches(self, context: Context, node: Node) -> Iterator[Patch | MatchFailure]:
        if (key := (read_norms, self.of_one_place)) not in context.scratch:
            context.scratch[key] = read_norms(node, self.of_one_place)
        norms: list[Norm] = [*filter(self.accepts, context.scratch[key])]
        site = next((norm.site for norm in norms if norm.site and self.counts_sites), None)
        if site:
            marker = Patch(context, node)
            marker.found(site)
            yield marker
        judged: set[Node] = set()
        failure = None
        for norm in norms:
            if norm.result.producer in judged:
                continue
            for form in self.forms(context):
                op = Patch(context, node)
                try:
                    region = _rebuilt(op, norm, form)
                except (MatchFailure, ShapeError) as error:
                    failure = as_miss(error)
                    continue
                judged.update(region.nodes)
                if self.is_gain(region, norm):
                    yield op
                elif len(region.new_nodes) < len(region.nodes):
                    held = [v for v in region.escaping() if v.made_by(*ELEMENTWISE, *ROOTS)]
                    if held:
                        yield MatchFailure("this value is also used elsewhere", held[0])
        if failure and not judged:  # It is no near miss where another form fits.
            yield failure


def _rebuilt(op: Patch, norm: Norm, form: Form) -> Region:
    moments, last = norm.moments, require(norm.result.producer, "the norm has no operator")
    require(norm.result.dtype is DType.FLOAT32, "this norm is not float32", norm.result)
    statistics = Statistics(op, norm.x, norm, norm.dimensions, op.context.has("SQUARE"))
    result = op.activated(form(op, norm, statistics), last)
    op.replace(norm.result, reshaped(op, result, norm.result.shape))
    op.handled.update(moments.idle_clamps)
    followed = [last, *(v.producer for v, term in moments.terms.items() if term and v.producer)]
    read = [each for node in followed for each in node.inputs]
    op.stop_at(moments.source, *(each for each in read if not moments.terms.get(each)))

    region = Region(op)
    escaping = region.escaping()
    for value in escaping:
        term = moments.terms.get(value)
        if term is None or value.dtype is not DType.FLOAT32:
            continue
        is_full = term.formula == CENTRED
        groups = [g for g in norm.layout if g and (is_full or moments.axes.isdisjoint(g))]
        part = next((part for formula, part in statistics.parts if formula == term.formula), None)
        if part is not None and [group for group in term.layout if group] == groups:
            op.replace(value, reshaped(op, part, value.shape))
    return Region(op) if escaping else region


def _work(nodes: Iterable[Node], norm: Norm) -> float:
    """Estimate the work of `nodes`, in passes of a MUL over x."""

    def share(value: Value) -> float:
        sizes, term = norm.moments.sizes, norm.moments.terms.get(value)
        if term is None:
            return elements(value.shape) / elements(norm.x.shape)
        # By the axes that it holds, since a dynamic dimension may stand for several.
        return elements(tuple(sizes[axis] for axis in flat(term.layout))) / elements(sizes)

    return sum(
        _COSTS.get(node.op, 1) * max(share(node.inputs[0]), share(node.output))
        for node in nodes
        if node.op not in VIEWS
    )
