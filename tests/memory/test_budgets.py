"""--max-arena from end to end."""

import re
from functools import cache

import numpy as np
import pytest

import circlepass
from circlepass.errors import BudgetError, MismatchError, UsageError
from circlepass.formats import load, pack
from circlepass.ir import DType
from circlepass.memory import search, tiling
from circlepass.memory.costs import multiply_adds
from circlepass.pipeline.limits import read_limit
from circlepass.targets.micro.arena import arena_of
from tests.support import SHARED, needs_shared, ops_of, raw, samples
from tests.support.command import refusal
from tests.support.fitting import bits_in_micro
from tests.support.quantizing import drawn
from tests.support.random_graphs.convnets import network, random_network

PLAN = "OfflineMemoryAllocation"


def mobile(net, x):
    return net.conv(net.block(net.conv(x, 8, stride=(2, 2)), 48, 8, 2), 2, stride=(2, 2))


MODEL = network(mobile, (1, 64, 32, 3))


def fitted(data=MODEL, limit="least", **options):
    return circlepass.optimize(data, max_arena=limit, **{"verify": False} | options)


@cache
def least():
    return fitted().data


def arena(data):
    return arena_of(load(data)).enough


def products(data):
    return sum(map(multiply_adds, load(data).nodes()))


def test_the_least_arena_costs_a_tenth_more_at_most():
    assert arena(least()) < 0.6 * arena(MODEL)
    assert products(least()) <= 1.1 * products(MODEL)
    assert bits_in_micro(least()) == bits_in_micro(MODEL)


def test_a_looser_budget_takes_less_work():
    limit = (arena(least()) + 2 * arena(MODEL)) // 3
    result = fitted(limit=limit)
    assert arena(least()) < arena(result.data) <= limit
    assert (
        sum(ops_of(MODEL).values())
        < sum(ops_of(result.data).values())
        < sum(ops_of(least()).values())
    )
    assert result.report.target == "micro"
    assert result.report.footprint.after.arena_bytes == arena(result.data)


def test_a_budget_that_is_met_changes_nothing():
    assert fitted(limit=arena(MODEL)).data == MODEL


def test_a_budget_that_cannot_be_met_names_one_that_can(tmp_path):
    (tmp_path / "in.tflite").write_bytes(MODEL)
    words = "run", tmp_path / "in.tflite", "-o", tmp_path / "out.tflite", "--no-verify"
    line = refusal(*words, "--max-arena", "4 KB", status=1)
    assert not (tmp_path / "out.tflite").exists()
    assert f"4,000 bytes: the least is {arena(least()):,}" in line
    assert re.search(r"keeps [\d,]+ for its own records, and the peak is [\d,]+ at a \w+", line)
    assert arena(fitted(limit=arena(least())).data) <= arena(least())


def test_a_model_without_operators_has_nothing_to_cut():
    data = network(lambda _, x: x, (1, 64))
    assert fitted(data).data == data


def test_a_second_run_changes_nothing():
    assert fitted(least()).data == least()
    assert circlepass.optimize(least(), verify=False).data == least()


def test_the_fit_is_verified_in_micro():
    pytest.importorskip("tflite_micro")
    checks = fitted(verify=True, max_size="least").report.verification
    assert (checks.status, checks.output_change) == ("verified", 0)
    assert "In micro, the strips and the memory plan change no bit of the outputs." in checks.notes


def test_a_wrong_strip_is_caught_even_if_the_outputs_hide_it(monkeypatch):
    def hidden(net, x):
        y = mobile(net, x)
        return net.op.MINIMUM(y, net.op.constant([-128], y.dtype, y.quantization), like=y)

    def swapped(graph, cuts):
        tiling.tile(graph, cuts)
        cuts[0][0].stage.results[-1].producer.inputs.reverse()

    monkeypatch.setattr(search, "tile", swapped)
    with pytest.raises(MismatchError, match=r"with the strips and the memory plan, 't\d+' is not"):
        fitted(network(hidden, (1, 64, 32, 3)), 30_000, passes=[], verify=True)


def chain(net, x):
    x = net.op.RESHAPE(net.op.RESHAPE(x, [64, 64]), [32, 128])
    return net.op.ADD(x, x, like=net.tensor())


def test_a_file_with_a_plan_is_optimized_and_gets_a_new_one():
    data = network(chain, (1, 4096))
    first = circlepass.optimize(data, ["plan_memory"], target="micro", verify=False).data
    second = circlepass.optimize(first, verify=False).data
    assert (ops_of(first)["RESHAPE"], ops_of(second)["RESHAPE"]) == (2, 1)
    assert raw.metadata(first)[PLAN] != raw.metadata(second)[PLAN]
    assert arena(second) < arena(first) < arena(data)
    assert bits_in_micro(second) == bits_in_micro(data)


def test_the_plan_can_be_skipped():
    data = network(chain, (1, 4096))
    options = {"target": "micro", "verify": False}
    assert load(circlepass.optimize(data, **options).data).memory_plan
    assert not load(circlepass.optimize(data, skip=["plan_memory"], **options).data).metadata


def test_a_float_model_gets_no_plan_unasked():
    data = network(chain, (1, 4096), DType.FLOAT32)
    assert not load(circlepass.optimize(data, target="micro", verify=False).data).metadata
    assert load(fitted(data).data).memory_plan


def test_a_plan_that_another_tool_left_behind_is_replaced():
    stale = samples.with_metadata(MODEL, **{PLAN: np.int32([0, 1, 2, 0, 64]).tobytes()})
    with pytest.raises(RuntimeError):
        bits_in_micro(stale)
    result = circlepass.optimize(stale, target="micro", verify=False)
    assert bits_in_micro(result.data) == bits_in_micro(MODEL)


def test_a_plan_that_overlaps_a_convolution_is_replaced():
    model = load(network(lambda net, x: net.conv(x, 2, (1, 1)), (1, 16, 16, 16)))
    model.main.set_plan(dict.fromkeys([*model.main.inputs, *model.main.outputs], 0))
    result = circlepass.optimize(pack(model).to_bytes(), target="micro", verify=False)
    assert len(set(load(result.data).memory_plan.values())) == 2
    assert "own plan was replaced" in result.report.notes[0]


def test_vela_gets_no_plan_and_no_strips():
    pytest.importorskip("ethosu")
    wide = network(mobile, (1, 96, 96, 3))
    planned = load(wide)
    planned.main.set_plan({planned.main.inputs[0]: 0})
    result = fitted(pack(planned).to_bytes(), 10**6, target="ethos-u55")
    assert ops_of(result.data) == ops_of(wide)
    assert PLAN not in raw.metadata(result.data)
    figures = result.report.footprint
    assert 0 < figures.for_size.sram_bytes < figures.after.sram_bytes
    assert "With `--optimise Size`, Vela takes" in repr(result.report)


@pytest.mark.sweep
def test_a_limit_on_an_npu_is_held_against_velas_sram():
    pytest.importorskip("ethosu")
    with pytest.raises(BudgetError, match="the least SRAM that Vela takes"):
        fitted(limit=1000, target="ethos-u55")


def test_other_targets_have_no_arena():
    with pytest.raises(UsageError, match="not for gpu"):
        fitted(target="gpu")


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("256k", 256_000),
        (" 256 KB", 256_000),
        ("256KiB", 262_144),
        ("1.5 mb", 1_500_000),
        ("57,900", 57_900),
        ("9 bytes", 9),
        ("Least", "least"),
        (1e3, 1000),
    ],
)
def test_sizes_are_read_as_people_type_them(text, size):
    assert read_limit("max_arena", text) == size


@pytest.mark.parametrize("text", ["", "small", "-1", "0", "1,5KB", 0, True, float("nan"), [1]])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(UsageError, match="max_arena takes bytes"):
        fitted(limit=text)


@pytest.mark.sweep
def test_quantize_meets_a_budget():
    data = network(mobile, (1, 64, 32, 3), DType.FLOAT32)
    options = {"inputs": drawn(data), "input_type": "int8", "verify": False}
    assert arena(circlepass.quantize(data, max_arena="25KB", **options).data) <= 25_000


@pytest.mark.sweep
@pytest.mark.parametrize("seed", [2, 5, 6, 8, 9, 11, 19, 23])
def test_random_networks_keep_their_integers_under_every_budget(seed):
    data = random_network(seed)
    smallest = fitted(data).data
    results = [smallest]
    for limit in range(arena(smallest), arena(data), (arena(data) - arena(smallest)) // 2 + 1):
        results.append(fitted(data, limit).data)
        assert arena(results[-1]) <= limit
    assert arena(smallest) < arena(data)
    assert [*map(bits_in_micro, results)] == [bits_in_micro(data)] * len(results)


@needs_shared
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("mlcommons__tiny/vww_96_int8", 57_900),
        ("mlcommons__tiny/pretrainedResnet_quant", 43_900),
        ("tensorflow__tflite-micro/person_detect", 68_200),
    ],
)
def test_trained_models_fit_as_they_do_by_hand(name, most):
    data = (SHARED / "models" / "public" / f"{name}.tflite").read_bytes()
    result = fitted(data).data
    assert arena(result) <= most
    assert bits_in_micro(result) == bits_in_micro(data)
