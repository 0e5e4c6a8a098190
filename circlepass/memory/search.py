"""Chooses the stages to cut, and into how many strips, for a budget or for the least arena.

Under a ceiling on the peak, a dynamic program goes along the graph and keeps the choices that no
other beats in both persistent bytes and work. The ceiling falls in small steps. The most promising
choices are then built and planned, and their true arena decides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, product
from operator import attrgetter
from typing import NamedTuple

from circlepass.analysis.failure import MatchFailure
from circlepass.ir import Graph, Model, Node, Value
from circlepass.ir.copying import copy_model
from circlepass.memory.costs import Division, Price, divisions, is_view, multiply_adds
from circlepass.memory.planner import Planner
from circlepass.memory.stages import Stage, stage_of
from circlepass.memory.strips import Strips, Style
from circlepass.memory.tiling import tile
from circlepass.ops import VIEWS
from circlepass.targets.micro.arena import Arena
from circlepass.targets.micro.builds import dims
from circlepass.targets.micro.greedy import Block
from circlepass.targets.micro.in_place import IN_PLACE
from circlepass.targets.target import Target

MODEST_WORK = 0.1
"""The share of multiply-adds that the search for the least arena may add."""
MOST_WORK = 1.0
"""The share that it may add to meet a budget."""

_LONGEST_STAGE = 40
_CEILING_STEP = 0.98
_KEPT_CHOICES = 16
_MOST_BUILT, _BUILT_OPERATORS = 20, 3000
"""A search builds so many choices, or as many as have so many operators together."""
_ESTIMATE_ERROR = 0.03
_MANY_MOVES = 600


class Cut(NamedTuple):
    """A stage by its place in the graph, and how it is divided."""

    start: int
    stop: int
    division: Division


class Choice(NamedTuple):
    price: Price = Price()
    peak: int = 0
    cuts: tuple[Cut, ...] = ()

    @property
    def bytes(self) -> int:
        return self.peak + self.price.bytes


_UNCUT = Choice()


@dataclass(frozen=True)
class Fit:
    """A model with its memory plan."""

    model: Model
    arena: Arena
    choice: Choice = _UNCUT
    joined: Sequence[tuple[Value, Value]] = ()
    """The results of the stages: in the uncut model, and in this one."""

    @cached_property
    def multiply_adds(self) -> int:
        return sum(map(multiply_adds, self.model.nodes()))


class Search:
    """`model` becomes the uncut one, and gets its plan."""

    def __init__(self, model: Model, target: Target) -> None:
        self._target = target
        planner = Planner(model)
        self.uncut = Fit(model, planner.apply())
        self._nodes, self._live, self._scratch = model.main.nodes, planner.live, planner.scratch
        self._between = _bytes_between(model.main, planner.blocks)
        self._persistent = max(each.persistent for each in self.uncut.arena.layouts.values())
        self._stages, self._built = cache(self._divisions), cache(self._build)
        self.least = cache(self._least)

    def _least(self, share: float) -> Fit:
        """The least arena that this share of added multiply-adds can buy."""
        most, found = self.uncut.multiply_adds * share, list[Choice]()
        for choices in self._descent(max(self._live, default=0), most, attrgetter("products")):
            found += choices[:3]
            # From here on, each new operator costs more than its strip saves.
            if min(e.bytes for e in choices) > 1.15 * min(e.bytes for e in found):
                break
        fits, budget = [self.uncut], _BUILT_OPERATORS
        for choice in sorted(dict.fromkeys(found), key=attrgetter("bytes")):
            best = min(fits, key=lambda each: each.arena.enough)
            # Where the estimate of the best was too high, those of its rivals are too.
            to_beat = max(best.arena.enough, self._persistent + best.choice.bytes)
            if budget < 0 or self._persistent + choice.bytes > to_beat * (1 + _ESTIMATE_ERROR):
                break
            fit = self._built(choice)
            budget -= max(len(fit.model.main), _BUILT_OPERATORS // _MOST_BUILT)
            fits += [fit] * (fit.multiply_adds <= self.uncut.multiply_adds + most)
        fits.sort(key=lambda each: (each.arena.enough, each.choice.price.work))
        # Only the best few repay a long search for their packing.
        fits += [self._built(each.choice, _MANY_MOVES) for each in fits[:3] if each.choice.cuts]
        return min(fits, key=lambda each: (each.arena.enough, each.choice.price.work))

    def within(self, budget: int) -> Fit | None:
        """The least added work that meets the budget."""
        if self.uncut.arena.enough <= budget:
            return self.uncut
        room, found = budget - self._persistent, list[Choice]()
        most = self.uncut.multiply_adds * MOST_WORK
        for choices in self._descent(room, most, attrgetter("work")):
            found += [each for each in choices if each.bytes <= room]
            if (
                max(each.bytes for each in choices) < 0.8 * room
                or choices[0].price.bytes > room / 2
            ):
                break
        tries = 0
        for choice in sorted(dict.fromkeys(found), key=lambda each: each.price.work):
            if choice.bytes <= room and (tries := tries + 1) <= _MOST_BUILT:
                if (excess := (fit := self._built(choice)).arena.enough - budget) <= 0:
                    return fit
                # The plan lost bytes between the tensors, and choices like it would too.
                room = min(room, choice.bytes - min(excess // 4, room // 50))
        fits = map(self.least, (MODEST_WORK, MOST_WORK))
        return next((each for each in fits if each.arena.enough <= budget), None)

    def _descent(
        self, ceiling: float, most: float, effort: Callable[[Price], int]
    ) -> Iterator[list[Choice]]:
        while ceiling > 0 and (choices := self._under(ceiling, most, effort)):
            yield choices
            ceiling = min(ceiling, max(each.peak for each in choices)) * _CEILING_STEP - 1

    def _under(self, ceiling: float, most: float, effort: Callable[[Price], int]) -> list[Choice]:
        """The best choices for the whole graph, from the fewest bytes to the least effort."""
        count = len(self._nodes)
        reached: list[list[Choice]] = [[_UNCUT], *([] for _ in range(count))]
        for start in range(count):
            choices = _frontier(reached[start], effort)
            if (live := self._live[start]) <= ceiling:
                reached[start + 1] += (each._replace(peak=max(each.peak, live)) for each in choices)
            for cut in self._cuts(start, ceiling) if choices else ():
                _, _, peak, price = cut.division
                reached[cut.stop] += (
                    Choice(each.price.plus(price), max(each.peak, peak), (*each.cuts, cut))
                    for each in choices
                    if each.price.products + price.products <= most
                )
        return _frontier(reached[count], effort)

    def _cuts(self, start: int, ceiling: float) -> Iterator[Cut]:
        """The stages from `start` that hold a peak, each in the fewest strips that stay under it.

        A stage reaches out beyond its peaks only to where less is alive.
        """
        between, narrowest = self._between, None
        for stop in range(start + 1, min(start + _LONGEST_STAGE, len(self._nodes)) + 1):
            if self._live[stop - 1] > ceiling:
                narrowest = ceiling
            elif narrowest is None and between[stop] <= between[start]:
                return
            if narrowest is None or between[stop] >= narrowest:
                continue
            narrowest = between[stop]
            if not (styles := self._stages(start, stop)):
                continue
            for each in styles:
                if division := next((one for one in each if one.peak <= ceiling), None):
                    yield Cut(start, stop, division)

    def _divisions(self, start: int, stop: int) -> list[list[Division]]:
        """For each axis and style, the divisions from the highest peak to the lowest."""
        nodes, found = self._nodes[start:stop], []
        for axis in _axes_to_try(nodes[-1]):
            stage = stage_of(nodes, axis)
            if stage is None or not all(map(self._can_cut, stage.axes)):
                continue
            for style in _styles(stage, self._target):
                found.append(
                    [*divisions(Strips(stage, style), self._between[start], self._scratch)]
                )
        return found

    def _can_cut(self, value: Value) -> bool:
        probes = [Node(name, [value], [value]) for name in ("SLICE", "CONCATENATION")]
        return not any(map(self._target.unsupported, probes))

    def _turned(self, cuts: tuple[Cut, ...]) -> Iterator[Cut]:
        """Turn each stage so that its operand is freed toward the nearer end of the arena.

        The free bytes then stay in one piece. Each result goes to the end opposite its operand.
        """
        is_low, done = False, cuts[0].start
        for start, stop, division in cuts:
            is_low ^= sum(e.op not in IN_PLACE | VIEWS for e in self._nodes[done:start]) % 2 == 1
            stage, count = division.strips.stage, len(division.borders)
            if is_low and is_view(stage, stage.results[-1]):
                strips = Strips(stage, division.strips.style._replace(runs_backwards=True))
                found = divisions(strips, self._between[start], self._scratch)
                division = next((e for e in found if len(e.borders) == count), division)
            yield Cut(start, stop, division)
            is_low, done = not is_low, stop

    def _build(self, choice: Choice, moves: int = 60) -> Fit:
        if not choice.cuts:
            return self.uncut
        model = copy_model(self.uncut.model)
        nodes, cuts = model.main.nodes, []
        for start, stop, (strips, borders, _, _) in self._turned(choice.cuts):
            stage = stage_of(nodes[start:stop], strips.passages[-1].axis)
            assert stage is not None
            cuts.append((Strips(stage, strips.style), borders))
        try:
            tile(model.main, cuts)
        except MatchFailure:
            return self.uncut
        known = {*map(self._target.fault, self._nodes), None}
        if not known.issuperset(map(self._target.fault, model.main.nodes)):
            return self.uncut
        joined = [
            pair
            for cut, (strips, _) in zip(choice.cuts, cuts, strict=True)
            for pair in zip(cut.division.strips.stage.results, strips.stage.results, strict=True)
        ]
        return Fit(model, Planner(model).apply(moves), choice, joined)


def _frontier(choices: list[Choice], effort: Callable[[Price], int]) -> list[Choice]:
    kept: list[Choice] = []
    for each in sorted(choices, key=lambda each: (each.price.bytes, effort(each.price), each.peak)):
        if not kept or effort(each.price) < effort(kept[-1].price):
            kept.append(each)
    if len(kept) <= _KEPT_CHOICES:
        return kept
    return [kept[n * (len(kept) - 1) // (_KEPT_CHOICES - 1)] for n in range(_KEPT_CHOICES)]


def _bytes_between(graph: Graph, blocks: Mapping[Value, Block]) -> list[int]:
    """The bytes of the tensors that are alive before each operator, and after the last."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    changes = [0] * (len(places) + 2)
    for value, block in blocks.items():
        first = places[value.producer] + 1 if value.producer else 0
        last = max((places[each] for each in value.users), default=first - 1)
        changes[first] += block.size
        changes[(len(places) if value.is_output else last) + 1] -= block.size
    return [*accumulate(changes)][:-1]


def _axes_to_try(node: Node) -> set[int]:
    """The outermost axis, whose runs are views, the longest, and the channels."""
    sizes = dims(node.output) if node.outputs else ()
    longer = [axis for axis, size in enumerate(sizes) if size > 1]
    return (
        {longer[0], max(longer[:-1] or longer, key=sizes.__getitem__), longer[-1]}
        if longer
        else set()
    )


def _styles(stage: Stage, target: Target) -> Iterator[Style]:
    has_halos = any(
        each.window.span > 1 and each.node.inputs[place].producer in stage.nodes
        for each in stage.passages
        for place in each.sources
    )
    can_pad = target.has("PAD") and any(each.can_be_padded for each in stage.passages)
    for style in product({False, has_halos}, {False, can_pad}):
        yield Style(*style)
