"""Finds the plan that suits a budget. Estimates propose candidates, and measurements judge."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

from circlepass.ir import DType
from circlepass.quantizer.knapsack import Cost, cheapest, noise, total, traded, upgrades
from circlepass.quantizer.offers import Menu
from circlepass.quantizer.precisions import Option, Plan
from circlepass.quantizer.ranges import CAUTIONS
from circlepass.quantizer.sensitivity import measure_noises

_SIZE_WEIGHTS = (0.25, 2, 100)
"""What doubling the size counts against doubling the time. The later ones serve a size limit."""
_MOST_TRIES = 6
_AIM = 0.97
"""Of the noise that is allowed, so that an estimate that is a little off still passes."""
_HOPELESS = 10
"""With so many times the noise that is allowed, few layers would stay static."""
_WORTH_CLIPPING = 1.2
"""Other ranges than the usual ones have to give so many times less noise. A smaller gain on the
few samples that are held out is chance."""
_STATIC_RISK, _STATIC_MARGIN = 0.05, 4.0
"""Fixed ranges suit inputs less that the samples did not show. Where a layer can do without them,
they have to save this share of the time, and to pass the budget by so many dB."""
_UNNOTICED = 1.025
"""So much more noise, a tenth of a dB, is given for speed."""


class Style(NamedTuple):
    """What a candidate is, besides its plan."""

    is_all_narrow: bool = False
    """Even the delicate operators have 8 bits."""
    caution: float = CAUTIONS[0]


@dataclass(frozen=True, eq=False)
class Tried:
    plan: Plan
    style: Style
    time: float
    size: int
    noise: float
    score: float


class Judge(Protocol):
    def tried(self, plan: Plan, style: Style) -> Tried:
        """Builds a candidate, and measures it on the samples that are held out."""

    def probed(self, plan: Plan, style: Style) -> float:
        """The noise of a model that is float but for `plan`, on a few calibration samples."""


class Search:
    def __init__(
        self,
        menu: Menu,
        judge: Judge,
        needs_integers: bool,
        scores_by_snr: bool,
        progress: Callable[[str], None],
    ) -> None:
        self._menu, self._judge, self._progress = menu, judge, progress
        self._needs_integers, self._scores_by_snr = needs_integers, scores_by_snr
        self._tried: dict[object, Tried] = {}
        self._is_all_narrow = False
        self._unit = self._measured(self._fastest_plan(), Style(needs_integers))
        """The candidate by whose time and size the others are weighed."""

    @property
    def seen(self) -> list[Tried]:
        return list(self._tried.values())

    def keep_to_8_bits(self) -> bool:
        """Rule out wider activations from now on. Tell whether that is news."""
        if self._is_all_narrow:
            return False
        self._menu, self._is_all_narrow = self._narrow(), True
        self._tried = {key: each for key, each in self._tried.items() if each.style.is_all_narrow}
        return True

    def fastest(self, least: float, max_size: float) -> Tried | None:
        """The fastest that scores `least` and fits, where size counts a little too."""
        for weight in _SIZE_WEIGHTS if max_size < math.inf else _SIZE_WEIGHTS[:1]:
            for menu, style in self._families(least):
                self._reach(menu, style, weight, least + self._margin(menu.values()))
            passed = [each for each in self.seen if self._passes(each, least)]
            if fitting := [each for each in passed if each.size <= max_size]:
                return min(fitting, key=lambda each: (round(self._price(each), 3), each.noise))
            if not passed:
                break
        return None

    def most_faithful(self, max_size: float) -> Tried | None:
        menu = self._menu if self._needs_integers else self._without_static()
        styles = [self._style(menu, is_all_narrow=False)] if self._needs_integers else [Style()]
        for style in styles:
            self._fill(menu, style, max_size)
        if self._needs_integers:
            self._fill(self._narrow(), styles[0]._replace(is_all_narrow=True), max_size)
        fitting = [each for each in self.seen if each.size <= max_size]
        if not fitting:
            return None
        best = max(fitting, key=lambda each: (each.score, -each.noise))
        if not self._scores_by_snr:
            return best
        alike = [each for each in fitting if each.noise <= _UNNOTICED * best.noise]
        return min(alike, key=self._price)

    def _families(self, least: float) -> Iterator[tuple[Menu, Style]]:
        """The kinds of candidate that may yet win, in the light of those that were tried."""
        if self._needs_integers:
            style = self._style(self._menu, is_all_narrow=True)
            plain = self._measured(self._fastest_plan(), style)
            if plain.score < least or any(o.precision.grid.bits == 4 for o in self._options()):
                yield self._narrow(), style
                yield self._menu, style._replace(is_all_narrow=False)
            return
        yield self._without_static(), Style()
        allowed = [each.noise for each in self.seen if each.score >= least]
        allowed = [10 ** (-(least + _STATIC_MARGIN) / 10)] if self._scores_by_snr else allowed
        is_static = any(each.precision.activations for each in self._unit.plan.values())
        if is_static and self._unit.noise < _HOPELESS * max(allowed, default=0):
            yield self._menu, self._style(self._menu, is_all_narrow=False)

    def _style(self, menu: Menu, is_all_narrow: bool) -> Style:
        """With the ranges that serve the model best when all its layers are static."""
        tried = [
            self._measured(self._fastest_plan(), Style(self._needs_integers, c)) for c in CAUTIONS
        ]
        best = min(tried, key=lambda each: each.noise)
        best = best if _WORTH_CLIPPING * best.noise < tried[0].noise else tried[0]
        return Style(is_all_narrow, best.style.caution)

    def _reach(self, menu: Menu, style: Style, weight: float, least: float) -> None:
        """Find the first plan that passes, on the way from the cheapest to the most faithful."""
        cost = self._cost(weight)
        start = cheapest(menu, cost)
        tried = {0: self._measured(start, style)}
        if tried[0].score >= least or all(len(each) == 1 for each in menu.values()):
            return
        self._measure_noises(menu, style)
        steps = upgrades(menu, cost)
        now, gains = dict(start), []
        for layer, option in steps:
            gains.append(noise(option) - noise(now[layer]))
            now[layer] = option
        estimates = [max(each, 1e-30) for each in accumulate(gains, initial=total(start))]
        low, high = 0, len(steps) + 1
        tries = _MOST_TRIES if self._scores_by_snr else len(steps).bit_length() + 1
        for left in range(tries, 0, -1):
            place = (low + high) // 2
            if self._scores_by_snr:
                place = _likely_first(estimates, tried, low, high, _AIM * 10 ** (-least / 10))
            place = len(steps) if left == 1 and high > len(steps) else place
            if not low < place < high:
                break
            tried[place] = self._measured(start | dict(steps[:place]), style)
            low, high = (low, place) if tried[place].score >= least else (place, high)
        if high in tried and self._scores_by_snr:
            # The last step may have been a large one, whose gain cheaper options can use up.
            best = tried[high]
            slack = (_AIM * 10 ** (-least / 10) / max(best.noise, 1e-30) - 1) * estimates[high]
            if slack > 0:
                self._measured(traded(best.plan, menu, cost, noise, slack), style)

    def _fill(self, menu: Menu, style: Style, max_size: float) -> None:
        size: Cost = lambda option: option.size  # noqa: E731
        smallest = self._measured(cheapest(menu, size), style)
        room = max_size - smallest.size
        if room < 0 or all(len(each) == 1 for each in menu.values()):
            return
        self._measure_noises(menu, style)
        for _ in range(_MOST_TRIES):
            plan = traded(smallest.plan, menu, noise, size, room)
            no_larger = {k: [o for o in menu[k] if o.size <= plan[k].size] for k in plan}
            slack = (_UNNOTICED - 1) * total(plan)
            plan = traded(plan, no_larger, lambda option: option.time, noise, slack)
            if (excess := self._measured(plan, style).size - max_size) <= 0:
                return
            spent = total(plan, size) - total(smallest.plan, size)
            room = min(room, spent) - excess

    def _measure_noises(self, menu: Menu, style: Style) -> None:
        measure_noises(menu, lambda plan: self._judge.probed(plan, style), self._progress)

    def _measured(self, plan: Plan, style: Style) -> Tried:
        style = style._replace(is_all_narrow=style.is_all_narrow or self._is_all_narrow)
        is_static = self._needs_integers or any(o.precision.activations for o in plan.values())
        key = (*(plan[layer] for layer in self._menu), is_static and style)
        if key not in self._tried:
            self._progress(f"Measuring candidate {len(self._tried) + 1}")
            self._tried[key] = self._judge.tried(plan, style)
        return self._tried[key]

    def _cost(self, weight: float) -> Callable[[Priced], float]:
        time, size = max(self._unit.time, 1), self._unit.size
        return lambda each: each.time / time + weight * each.size / size

    def _passes(self, tried: Tried, least: float) -> bool:
        return tried.score >= least + self._margin([tried.plan.values()])

    def _margin(self, options: Iterable[Iterable[Option]]) -> float:
        is_static = any(each.precision.activations for some in options for each in some)
        return _STATIC_MARGIN * (is_static and self._scores_by_snr and not self._needs_integers)

    def _price(self, tried: Tried) -> float:
        is_static = any(each.precision.activations for each in tried.plan.values())
        return self._cost(_SIZE_WEIGHTS[0])(tried) + _STATIC_RISK * is_static

    def _fastest_plan(self) -> Plan:
        return cheapest(_only(self._menu, lambda o: o.precision.grid.bits > 4), _time_then_size)

    def _options(self) -> Iterator[Option]:
        return (option for options in self._menu.values() for option in options)

    def _without_static(self) -> Menu:
        return _only(self._menu, lambda option: option.precision.activations is None)

    def _narrow(self) -> Menu:
        return _only(self._menu, lambda option: option.precision.activations is DType.INT8)


Priced = Option | Tried


def _time_then_size(option: Option) -> float:
    return option.time + 1e-3 * option.size


def _only(menu: Menu, is_wanted: Callable[[Option], bool]) -> Menu:
    return {layer: [*filter(is_wanted, options)] or options for layer, options in menu.items()}


def _likely_first(
    estimates: list[float], tried: dict[int, Tried], low: int, high: int, allowed: float
) -> int:
    """The first place after `low` that should be quiet enough, by how the estimates were off."""
    slope, offset = tried[low].noise / estimates[low], 0.0
    other = high if high in tried else max((each for each in tried if each < low), default=None)
    if other is not None and estimates[other] != estimates[low]:
        slope = (tried[other].noise - tried[low].noise) / (estimates[other] - estimates[low])
        if other != high:  # Two near points say little of the slope beyond them.
            slope = max(slope, tried[low].noise / estimates[low] / 2)
        offset = tried[low].noise - slope * estimates[low]
    last = min(high, len(estimates) - 1)
    return next((n for n in range(low + 1, last) if offset + slope * estimates[n] <= allowed), last)
