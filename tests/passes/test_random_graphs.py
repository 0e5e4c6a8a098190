"""The passes on random graphs. `tools/fuzz_passes.py` runs more seeds, and shows a failing one."""

from collections import Counter
from contextlib import nullcontext

import pytest

from circlepass.formats import load
from circlepass.ir import DType
from circlepass.rewrite.registry import families
from tests.support import build, tensor
from tests.support.random_graphs import integer_trial, random_model, trial
from tests.support.random_graphs.quantized import random_quantized
from tests.support.random_graphs.supervisor import verdicts
from tests.support.random_graphs.trial import sound_passes

pytestmark = pytest.mark.sweep

SEEDS = [*range(250), 506, 1361, 1425, 2381, 4277, 5641, 5745, 6840, 7225]
"""The last few once failed."""


@pytest.fixture(scope="module")
def results():
    return list(verdicts(trial.judge, SEEDS))


def test_values_and_interface_are_kept_and_a_second_run_changes_nothing(results):
    assert {each.seed: each.faults for each in results if each.faults} == {}
    assert sum(each.is_compared for each in results) >= 0.95 * len(SEEDS)


def test_each_family_fired(results):
    rewrites = sum((each.rewrites for each in results if each.is_compared), Counter())
    counts = {
        family: sum(rewrites[each.name] for each in passes)
        for family, passes in families().items()
        # LiteRT runs no Flex operator, so tests/passes/convert/flex holds those against TensorFlow.
        if family != "flex" and any(each.name in sound_passes() for each in passes)
    }
    assert len(counts) >= 8
    assert min(counts.values()) >= 3, counts


def test_integer_graphs_keep_their_integers_or_stay_near_their_twins():
    once_wrong = 1312, 1784, 5930, 9030, 12291, 14896, 15687, 17793, 18821
    once_wrong += 11777, 17752, 19521, 19918
    results = list(verdicts(integer_trial.judge, [*range(150), *once_wrong]))
    assert {each.seed: each.faults for each in results if each.faults} == {}
    assert sum(each.is_compared and bool(each.rewrites) for each in results) >= 50


@pytest.mark.parametrize(("step", "is_right"), [(0, True), (6, False)])
def test_a_result_that_requantizes_is_held_to_the_float_reference(step, is_right):
    def model(twice, step):
        def body(op, x):
            coded = op.QUANTIZE(x, like=tensor(x.shape, DType.INT8, 0.11)) if twice else x
            y = op.DEQUANTIZE(op.QUANTIZE(coded, like=tensor(x.shape, DType.INT8, 0.1)))
            return op.ADD(y, 0.01 * step)

        return build(body, (4, 8))

    before = model(True, 0)
    original = trial._Original(load(before), before, 0)
    with nullcontext() if is_right else pytest.raises(AssertionError, match="float reference"):
        original.compare(model(False, step), requantizes=True)


def test_a_seed_always_gives_the_same_model():
    assert random_model(7) == random_model(7) != random_model(8)
    assert random_quantized(7) == random_quantized(7) != random_quantized(8)
