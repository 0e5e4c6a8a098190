"""Rules that give a function of one quantized tensor the cheapest form that the target has."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from typing import NamedTuple

import numpy as np

from circlepass.analysis import simulation
from circlepass.analysis.accuracy import CLOSE, NO_WORSE, Bound
from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.formulas import Formula, sampled_formulas
from circlepass.analysis.functions import Curve, Function, functions_ending_at, goes_on, parts_of
from circlepass.ir import Array, DType, Node, Value
from circlepass.ops import names
from circlepass.ops.evaluation import Undefined
from circlepass.passes.common.integer_forms import (
    POSITIONS,
    Positions,
    emit_formula,
    look_up,
    quantized_constant,
    requantized,
    signed,
)
from circlepass.passes.common.views import passed_on
from circlepass.rewrite.patch import Context, Patch
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Numbers, Rule, Stage
from circlepass.targets.target import Target

_DECOMPOSED = names("EXP GELU LOG")
"""Alone and on 8 bits, these are left to lowerings of their own."""
_LARGEST_CONSTANT = 4096
_LOOK_UP_TIME = 0.5
"""A look-up's int32 positions take memory, so it has to gain that much."""


def has_fault(target: Target, nodes: Iterable[Node]) -> bool:
    return any(map(target.fault, nodes))


_Form = Callable[[Patch, Value, Curve], Value | None]


class _Offer(NamedTuple):
    patch: Patch
    time: float
    nodes: list[Node]
    result: Value


class Search:
    """The forms of one function that the target runs, and that it needs or gains by."""

    def __init__(self, context: Context, function: Function, insists: bool) -> None:
        self.context, self.function = context, function
        self.must_go = insists or has_fault(context.target, function.nodes)

    def offer(self, build: Callable[[Patch], Value | None], part: float = 1) -> _Offer | None:
        """A gain is fewer operators, in less than `part` of the time."""
        function, old = self.function, self.function.result
        assert old.producer is not None
        op = Patch(self.context, old.producer)
        new = build(op)
        if new is None or has_fault(self.context.target, nodes := [*op.nodes]):
            return None
        op.handled.update(function.nodes)
        op.stop_at(function.source)
        op.replace(old, passed_on(op, new, old) if new is function.source else new)
        region = Region(op)
        if any(self.context.target.miscompiles.of(each, region.wiring) for each in nodes):
            return None  # Some show only among the other readers.
        before, after = region.times()
        is_gain = after < part * before and len(nodes) < len(region.nodes) - len(region.surviving)
        return _Offer(op, after, nodes, new) if is_gain or self.must_go else None

    def formula_offers(
        self,
        fits: Callable[[Array], bool],
        most: float = inf,
        widens: bool = False,
        part: float = 1,
    ) -> list[_Offer]:
        """Return the formulas that would fit without rounding, cheapest first."""
        curve = self.function.sampled
        if not self.must_go:
            most = min(most, len(self.function.nodes) - 1)
        widths = dict.fromkeys([curve.source.is_wide, curve.source.is_wide or widens])
        builds = [
            partial(_by_formula, formula, is_wide)
            for formula, numbers in sampled_formulas(curve, most)
            if fits(numbers)
            for is_wide in widths
        ]
        offers = filter(None, (self._in_a_type_that_runs(build, part) for build in builds))
        return sorted(offers, key=lambda each: each.time)

    def _in_a_type_that_runs(self, build: _Form, part: float) -> _Offer | None:
        """A target without kernels for uint8 gets the form in int8, which changes no number."""
        x, curve = self.function.source, self.function.sampled
        shifted = replace(curve, source=signed(curve.source), result=signed(curve.result))

        def in_int8(op: Patch) -> Value | None:
            made = build(op, requantized(op, x, shifted.source), shifted)
            return made and requantized(op, made, curve.result)

        offer = self.offer(lambda op: build(op, x, curve), part)
        is_unsigned = DType.UINT8 in (curve.source.dtype, curve.result.dtype)
        return offer or (self.offer(in_int8, part) if is_unsigned and self.must_go else None)

    @property
    def may_look_up(self) -> bool:
        """Where a GATHER is slow, a table is only for a function that nothing else would run."""
        target, function = self.context.target, self.function
        is_last_resort = self.must_go and target.fallback is None
        is_wanted = is_last_resort or not target.cost.may_be_slow("GATHER")
        return is_wanted and not function.params_pair[0].is_wide

    def look_ups(self, numbers: Array) -> Iterator[Patch]:
        for positions in POSITIONS:
            build = partial(_by_table, numbers, positions)
            if offer := self._in_a_type_that_runs(build, _LOOK_UP_TIME):
                yield offer.patch


def _by_formula(formula: Formula, is_wide: bool, op: Patch, x: Value, curve: Curve) -> Value:
    return emit_formula(op, formula, x, curve, DType.INT16 if is_wide else curve.source.dtype)


def _by_table(
    numbers: Array, positions: Positions, op: Patch, x: Value, curve: Curve
) -> Value | None:
    like = Value(curve.result.dtype, x.shape, None, curve.result.quantization)
    return look_up(op, x, curve.result.nearest(numbers), like, positions)


class FunctionRule(Rule):
    roots = simulation.POINTWISE
    stage = Stage.POLISH
    numbers = Numbers.QUANTIZED
    shares = True

    def __init__(self, *, islands: bool = False, requested: bool = False) -> None:
        """With `islands`, it takes only what lies between a DEQUANTIZE and a QUANTIZE. With
        `requested`, it is the rule for when the user asks for its pass."""
        self._islands, self.only_on_request = islands, requested
        if islands:
            self.roots = names("QUANTIZE")

    def offers(self, search: Search) -> Iterator[Patch | MatchFailure]:
        raise NotImplementedError

    def patches(self, context: Context, node: Node) -> Iterator[Patch | MatchFailure]:
        if not node.output.is_quantized:
            return
        if self._islands:
            found = [] if node.inputs[0].is_quantized else functions_ending_at(node.output)[:1]
        else:
            if parts_of not in context.scratch:  # A part that went first could hide the whole.
                context.scratch[parts_of] = [] if goes_on(node.output) else parts_of(node.output)
            found = context.scratch[parts_of]
        for function in found:
            is_lone = len(function.nodes) == 1 and function.nodes[0].op in _DECOMPOSED
            key = self, function.state
            if key not in context.fruitless and (not is_lone or function.params_pair[0].is_wide):
                search = Search(context, function, self._islands and self.only_on_request)
                context.fruitless.add(key)
                for offer in self.offers(search):
                    context.fruitless.discard(key)
                    yield offer


class SameIntegers(FunctionRule):
    """Each input value gives what it gave, whether kernels round once or twice."""

    def offers(self, search: Search) -> Iterator[Patch]:
        function, result = search.function, search.function.result
        curve = function.sampled
        if not curve.x.size or (sample := function.table(curve.x)) is None:
            return
        reach = 1.5 * curve.result.scale
        # Two steps that round are next to never the same as others.
        offers = search.formula_offers(
            lambda y: bool((np.abs(y - sample) <= reach).all()), 2 if search.must_go else 1
        )
        # XNNPACK fails on a DEQUANTIZE of a constant that nothing in it reads.
        may_be_stored = all(user.op != "DEQUANTIZE" for user in result.users)
        is_small = 0 < (result.size or 0) <= _LARGEST_CONSTANT
        if may_be_stored and is_small and sample.min() == sample.max():
            filled = np.full(result.dims, sample[0])
            offer = search.offer(partial(quantized_constant, numbers=filled, params=curve.result))
            offers[:0] = filter(None, [offer])
        for offer in offers:
            if all(_is_same(function, offer, x) for x in (curve.x, function.domain)):
                yield offer.patch
        if search.may_look_up and (table := function.table(function.domain)) is not None:
            yield from search.look_ups(table)


def _is_same(function: Function, offer: _Offer, x: Array) -> bool:
    given = {function.source: x}
    if offer.result.buffer:
        given[offer.result] = np.asarray(simulation.sole_number(offer.result))
    sides = (function.nodes, function.result), (offer.nodes, offer.result)
    with suppress(Undefined):
        old, new = (simulation.certain(nodes, given, result) for nodes, result in sides)
        once, again = (simulation.rounded_once(nodes, given)[result] for nodes, result in sides)
        was, coarse = (simulation.as_xnnpack(nodes, given)[result] for nodes, result in sides)
        is_kept = (coarse == was).all() or (coarse == once).all()
        return bool((old == new).all() and (once == again).all() and is_kept)
    return False


class Requantized(FunctionRule):
    """Over all input values, the result is about as close to the float reference as before."""

    numbers = Numbers.REQUANTIZED

    def offers(self, search: Search) -> Iterator[Patch | MatchFailure]:
        function, context = search.function, search.context
        is_wanted = self.only_on_request or context.target.cost.counts_cycles or context.explain
        if not search.must_go:
            if is_wanted and len(function.nodes) > 1:
                bound = CLOSE if self.only_on_request else NO_WORSE
                yield from (e.patch for e in _within(search, bound) if _is_meant(search, e))
            return
        if search.may_look_up:  # Nothing is closer, and only one or two operators are cheaper.
            yield from (each.patch for each in _within(search, CLOSE) if len(each.nodes) < 3)
            yield from search.look_ups(function.reference(function.domain))
        yield from (each.patch for each in _within(search, CLOSE))
        if not self._islands:  # Those may yet be lowered closely, operator by operator.
            yield MatchFailure("no integer form is close enough to this function", function.result)


class RoundedInto(FunctionRule):
    """Fuses into one builtin, if the function is meant to be that and nothing else is closer."""

    numbers = Numbers.REQUANTIZED

    def __init__(self, builtin: str) -> None:
        super().__init__(requested=True)
        self._builtin = builtin

    def offers(self, search: Search) -> Iterator[Patch]:
        if len(search.function.nodes) > 1:
            found = _within(search, CLOSE, by_time=False, part=inf)
            for best in [each for each in found if len(each.nodes) < 2][:1]:
                if best.result.made_by(self._builtin) and best.nodes and _is_meant(search, best):
                    yield best.patch


def _is_meant(search: Search, offer: _Offer) -> bool:
    """The noise of a coarse Mish would cover a GELU, so the two are compared without rounding."""
    curve = search.function.sampled
    numbers = simulation.unrounded(offer.nodes, {search.function.source: curve.x})[offer.result]
    return bool(np.abs(numbers - curve.y).max() <= 0.01 * np.ptp(curve.y) + curve.result.scale)


def _within(search: Search, bound: Bound, by_time: bool = True, part: float = 1) -> list[_Offer]:
    """Return the offers within `bound`, closest first. `by_time` keeps only the cheapest."""
    function, curve = search.function, search.function.sampled
    if not curve.x.size:
        return []
    # What only saves time has to save a good part of it.
    most = inf if search.must_go else max(1, len(function.nodes) // 2)
    rough = function.accuracy(curve)
    offers = search.formula_offers(lambda y: rough.used(y, bound) <= 1, most, search.must_go, part)
    if not offers:
        return []
    whole = function.curve(function.domain)
    accuracy = function.accuracy(whole)
    passed: list[tuple[float, _Offer]] = []
    for offer in offers:
        if by_time and passed and offer.time > passed[0][1].time:
            break
        with suppress(Undefined):
            numbers = simulation.as_kernels(offer.nodes, {function.source: whole.x})[offer.result]
            if (used := accuracy.used(numbers, bound)) <= 1:
                passed.append((round(used, 3), offer))
    return [offer for _, offer in sorted(passed, key=lambda each: each[0])]
