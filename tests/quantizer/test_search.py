"""The search alone, with a judge whose noises are known."""

import math

import pytest

from circlepass.quantizer.measuring import decibels
from circlepass.quantizer.precisions import DYNAMIC_INT8, FLOAT16, PRECISIONS, STATIC_INT8, Option
from circlepass.quantizer.search import Search, Tried

INT4 = next(each for each in PRECISIONS if each.grid.bits == 4)


class Judge:
    """Noises add up, but to twice what the probes say."""

    def __init__(self, sensitivities):
        self.sensitivities, self.probes = sensitivities, 0
        self.menu = {
            layer: [
                Option(FLOAT16, None, time=300, size=200, error=1e-3),
                Option(DYNAMIC_INT8, None, time=100, size=100, error=1),
                Option(INT4, None, time=130, size=56, error=100),
            ]
            for layer in range(len(sensitivities))
        }
        self.search = Search(self.menu, self, False, True, lambda _: None)

    def noise(self, plan):
        return sum(self.sensitivities[layer] * option.error for layer, option in plan.items())

    def probed(self, plan, style):
        self.probes += 1
        return self.noise(plan) / 2

    def tried(self, plan, style):
        time, size = (sum(getattr(o, key) for o in plan.values()) for key in ("time", "size"))
        return Tried(plan, style, time, size, self.noise(plan), decibels(self.noise(plan)))


def having(tried, precision):
    return [layer for layer, option in tried.plan.items() if option.precision is precision]


@pytest.mark.parametrize("count", [20, 600])
def test_only_the_sensitive_layers_stay_in_float_and_the_probes_are_bounded(count):
    judge = Judge([0.01 if layer in (3, 17) else 0.0005 / count for layer in range(count)])
    found = judge.search.fastest(30, math.inf)
    assert having(found, FLOAT16) == [3, 17] and not having(found, INT4)
    assert judge.probes <= 2 * min(count, 64)


def test_nothing_is_probed_if_the_fastest_plan_passes():
    judge = Judge([1e-6] * 10)
    assert len(having(judge.search.fastest(30, math.inf), DYNAMIC_INT8)) == 10
    assert judge.probes == 0


def test_spare_bytes_go_to_the_sensitive_layers():
    judge = Judge([1e-6, 1e-4, 1e-6, 1e-3, 1e-6])
    assert having(judge.search.most_faithful(5 * 56 + 2 * 44 + 10), DYNAMIC_INT8) == [1, 3]
    assert judge.search.most_faithful(5 * 56 - 1) is None


def test_both_budgets_hold_together_or_nothing_is_found():
    judge = Judge([1e-7, 1e-4, 1e-7, 1e-4])
    assert having(judge.search.fastest(30, 320), INT4) == [0, 2]
    assert judge.search.fastest(30, 250) is None


@pytest.mark.parametrize(("least", "is_static"), [(25, True), (29, False)])
def test_static_layers_have_to_pass_by_a_margin(least, is_static):
    judge = Judge([0.0005])
    judge.menu[0].append(Option(STATIC_INT8, None, time=80, size=100, error=2))  # It gives 30 dB.
    found = Search(judge.menu, judge, False, True, lambda _: None).fastest(least, math.inf)
    assert bool(having(found, STATIC_INT8)) == is_static
