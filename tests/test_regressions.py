"""The shared regression models, end to end with their options, each in its own runtime.

tests/verify/test_blind_spots.py has the pairs, and tests/targets/test_litert_lm.py the bundles.
"""

import json
from functools import cache

import numpy as np
import pytest

import circlepass
from circlepass.targets.micro.cmsis_nn import CMSIS_NN
from tests.rewrite.test_float16_guards import error_in_float16
from tests.rewrite.test_resizing import assert_right_or_refused
from tests.support import SHARED, assert_same_values, needs_shared, run
from tests.support.elsewhere import loss, standings
from tests.support.models import shared_paths
from tests.support.parity import assert_as_near_to_twin, interface, random_inputs
from tests.support.runtimes import run_in

FOLDER = SHARED / "models/regressions"
pytestmark = needs_shared


def names(prefix=""):
    paths = shared_paths(f"models/regressions/{prefix}*.tflite")
    return [path.stem for path in paths if "." not in path.stem]


def original(name):
    return (FOLDER / f"{name}.tflite").read_bytes()


def inputs_of(name):
    if not (path := FOLDER / f"{name}.npz").exists():
        return random_inputs(original(name), dynamic_size=1)
    recorded = np.load(path)
    return [recorded[f"in/{value.name}"] for value in circlepass.load(original(name)).main.inputs]


@cache
def optimized(name, **options):
    options |= json.loads((FOLDER / "options.json").read_text()).get(name, {})
    return circlepass.optimize(original(name), runtime="litert", **options)


@pytest.mark.parametrize("name", names())
def test_it_is_verified_with_nothing_left_out_and_is_right_on_its_inputs(name):
    before, result, inputs = original(name), optimized(name), inputs_of(name)
    verification = result.report.verification
    assert verification.status in ("verified", "unchanged")
    assert not verification.left_out
    assert interface(result.data) == interface(before)
    declared = [each.shape for each in random_inputs(before, dynamic_size=1)]
    if declared != [each.shape for each in inputs]:
        assert_right_or_refused(before, result.data, inputs)
    elif name == "last-row-of-a-deep-siren":
        # It magnifies rounding, so the yardstick is what one step of float32 does to the original.
        [old], [new] = (run(data, inputs) for data in (before, result.data))
        [nudged] = run(before, [np.nextafter(each, np.float32(np.inf)) for each in inputs])
        assert np.linalg.norm(new - old) < 2 * np.linalg.norm(nudged - old) < np.linalg.norm(old)
    elif verification.method == "float_twin":
        assert_as_near_to_twin(before, result.data)
    else:
        assert_same_values(before, result.data, inputs)


@pytest.mark.parametrize("name", ["negative-power-for-micro", "last-row-of-a-deep-siren"])
def test_no_false_alarm(name):
    verification = optimized(name).report.verification
    assert (verification.status, verification.warnings) == ("verified", [])


def test_android_runs_what_it_ran():
    cases = names("android-")
    jobs = [(data, inputs_of(n)) for n in cases for data in (original(n), optimized(n).data)]
    found = standings("android", jobs)
    for name, before, after in zip(cases, found[::2], found[1::2], strict=True):
        assert before.error != np.inf, name
        assert loss(before, after) is None, name


def test_the_gpu_computes_them_rightly():
    cases = ["exclusive-position-ids", "half-of-a-count", "masked-row-with-beta", "bicubic-corners"]
    found = standings("gpu", [(optimized(name).data, inputs_of(name)) for name in cases])
    assert [name for name, each in zip(cases, found, strict=True) if each.error > 1e-3] == []


@pytest.mark.parametrize("name", names("cmsis-"))
def test_micro_gets_no_fault_of_cmsis_nn(name):
    def faults(data):
        return sum(bool(CMSIS_NN.fault(node)) for node in circlepass.load(data).nodes())

    assert faults(optimized(name).data) <= faults(original(name))
    assert faults(optimized(name, target="micro").data) == 0


@pytest.mark.parametrize("name", names("micro-"))
def test_micro_runs_it_or_the_report_says_that_it_does_not(name):
    result, inputs = optimized(name, target="micro"), inputs_of(name)
    if not result.report.obstacles:
        np.testing.assert_equal(
            [*run_in("micro", result.data, inputs)], run(original(name), inputs)
        )


def test_the_error_in_float16_does_not_grow():
    name = "half-precision-gelu"
    before, after = (
        error_in_float16(data, inputs_of(name)) for data in (original(name), optimized(name).data)
    )
    assert after <= before < 0.02


def test_an_old_runtime_gets_the_same_integers():
    name = "negated-codes"
    found = run_in("2.14", optimized(name).data, inputs_of(name))
    np.testing.assert_equal([*found], run(original(name), inputs_of(name), xnnpack=False))


@pytest.mark.parametrize("name", ["resampled-table", "resampled-table-wide"])
def test_folding_does_not_grow_a_table(name):
    before, after = len(original(name)), len(optimized(name).data)
    assert after < before if name == "resampled-table" else after <= before + (32 << 10)
