"""The TensorScatter operators against TensorFlow's, with indices that the caller gives."""

import numpy as np
import pytest
import tensorflow as tf

from circlepass.formats import load
from circlepass.targets import named_target
from tests.support import assert_stays, run_passes, weights
from tests.support.flex import assert_computes, flex_model
from tests.support.runtimes import run_in

KINDS = [getattr(tf.raw_ops, f"TensorScatter{n}") for n in ("Update", "Add", "Sub", "Max", "Min")]
REPEATED = np.int32([[[1, 2], [0, 0], [1, 2]], [[2, 1], [1, 2], [0, 0]]])
INPUTS = [weights(3, 4, 2), REPEATED, weights(2, 3, 2, seed=1)]


def all_kinds(x, indices, updates):
    return [kind(tensor=x, indices=indices, updates=updates) for kind in KINDS]


@pytest.mark.parametrize("target", [None, "gpu", "micro"])
def test_repeated_indices_count_as_in_tensorflow(target):
    after = run_passes(flex_model(all_kinds, *INPUTS), target=target)[0]
    assert_computes(after, INPUTS, all_kinds(*INPUTS))
    assert not any(map(named_target(target or "litert").fault, load(after).nodes()))


def test_any_size_may_be_dynamic():
    after = run_passes(flex_model(all_kinds, *INPUTS, dynamic=[0, 1]))[0]
    inputs = [weights(5, 3, 2), REPEATED[:1, :2], weights(1, 2, 2)]
    assert_computes(after, inputs, all_kinds(*inputs))


@pytest.mark.parametrize("target", [None, "gpu"])
def test_an_infinity_stays_in_a_row_that_no_index_names(target):
    def extremes(x, indices, updates):
        return [each(tensor=x, indices=indices, updates=updates) for each in (KINDS[0], KINDS[3])]

    inputs = [np.full((3, 4, 2), -np.inf, np.float32), *INPUTS[1:]]
    after = run_passes(flex_model(extremes, *inputs), target=target)[0]
    assert_computes(after, inputs, extremes(*inputs))


def test_one_that_ignores_bad_indices_stays():
    def lenient(x, indices, updates):
        return KINDS[0](tensor=x, indices=indices, updates=updates, bad_indices_policy="IGNORE")

    assert_stays(flex_model(lenient, *INPUTS), "resolve_flex_operators", "bad_indices_policy")


@pytest.mark.sweep
@pytest.mark.parametrize("runtime", ["gpu", "micro"])
def test_the_targets_compute_them_rightly(runtime):
    after = run_passes(flex_model(all_kinds, *INPUTS), target=runtime)[0]
    found = run_in(runtime, after, INPUTS)
    assert "will run on the CPU" not in found.log
    np.testing.assert_allclose(found, all_kinds(*INPUTS), atol=1e-5)
