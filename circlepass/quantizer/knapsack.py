"""Trades noise against cost over all layers, on the premise that their noises add up."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from circlepass.quantizer.layers import Layer
from circlepass.quantizer.offers import Menu
from circlepass.quantizer.precisions import Option, Plan

Cost = Callable[[Option], float]
Step = tuple[Layer, Option]


def noise(option: Option) -> float:
    return option.noise or 0


def total(plan: Plan, measure: Cost = noise) -> float:
    return sum(map(measure, plan.values()))


def cheapest(menu: Menu, cost: Cost) -> Plan:
    return {layer: min(each, key=lambda o: (cost(o), o.error)) for layer, each in menu.items()}


def upgrades(menu: Menu, cost: Cost) -> list[Step]:
    """From the cheapest plan to the most faithful, with the most gain for its cost first."""
    steps = [
        (rate, layer, option)
        for layer, start in cheapest(menu, cost).items()
        for rate, option in _hull(start, menu[layer], cost)
    ]
    return [(layer, option) for _, layer, option in sorted(steps, key=lambda each: each[0])]


def _hull(current: Option, options: list[Option], cost: Cost) -> Iterator[tuple[float, Option]]:
    """Each next option, and what it costs for a unit of noise less."""
    last = 0.0
    while better := [each for each in options if noise(each) < noise(current)]:
        rates = [(cost(each) - cost(current)) / (noise(current) - noise(each)) for each in better]
        last, current = max(min(rates), last), better[rates.index(min(rates))]
        yield last, current


def traded(plan: Plan, menu: Menu, gain: Cost, spend: Cost, allowance: float) -> Plan:
    """Lower `gain` as far as `allowance` more of `spend` allows, with the best bargain first."""
    plan = dict(plan)

    def bargain(layer: Layer) -> tuple[float, Option]:
        now, best = plan[layer], (0.0, plan[layer])
        for each in menu[layer]:
            won, paid = gain(now) - gain(each), spend(each) - spend(now)
            if won > 0 and paid <= allowance and (rate := won / max(paid, 1e-30)) > best[0]:
                best = rate, each
        return best

    offers = {layer: bargain(layer) for layer in plan}
    while offers := {layer: each for layer, each in offers.items() if each[0] > 0}:
        layer = max(offers, key=lambda each: offers[each][0])
        if (paid := spend(offers[layer][1]) - spend(plan[layer])) <= allowance:
            allowance, plan[layer] = allowance - paid, offers[layer][1]
        offers[layer] = bargain(layer)
    return plan
