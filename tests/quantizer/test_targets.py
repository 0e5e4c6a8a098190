"""What the quantizer makes for each target runs there."""

from dataclasses import replace

import pytest

from circlepass import BudgetError, quantize
from circlepass.analysis.edges import is_edge
from circlepass.formats import load
from circlepass.ir import DType
from circlepass.quantizer.layers import find_layers
from circlepass.quantizer.offers import Offers
from circlepass.runtime.destination import Unavailable
from circlepass.targets import named_target
from circlepass.targets.litert.releases import back_to
from tests.support import run
from tests.support.npu import in_vela
from tests.support.quantizing import CNN, MLP, TRANSFORMER, drawn, snr
from tests.support.runtimes import run_all

both = pytest.mark.parametrize("data", [CNN, TRANSFORMER], ids=["CNN", "transformer"])


def offered(target, data=MLP, place=0):
    model = load(data)
    offers = Offers(target, model.format, set(model.nodes()), offers_int4=True)
    return {each.name: each for each, _ in offers.precisions(find_layers(model.graphs)[place])}


def snr_in(runtime, original, data):
    samples = drawn(original, 3, seed=99)
    results = run_all(runtime, [(data, [*each.values()]) for each in samples])
    remaining = iter(results)
    return snr(original, data, samples, lambda *_: next(remaining)), results[0].log


def test_a_target_is_offered_what_its_tables_say_that_it_runs_well():
    litert = named_target("litert")
    assert {"dynamic int8", "static int8", "int4 in blocks of 32"} < offered(litert).keys()
    assert not {"16-bit activations", "static int4"} & offered(litert).keys()
    assert "dynamic int8" not in offered(litert, CNN, place=1)  # It is depthwise.
    assert offered(named_target("ethos-u55")).keys() == {"static int8", "16-bit activations"}
    assert "static int8" not in offered(named_target("gpu"))
    renamed = replace(named_target("micro"), name="litert")
    assert offered(renamed, CNN, 1).keys() == {"static int8", "static int4", "16-bit activations"}


def test_an_older_runtime_is_offered_one_scale_and_no_int4():
    old = offered(back_to("2.14", named_target("litert"), "tflite"))
    assert old["dynamic int8"].grid.has_one_scale
    assert not any(each.is_dynamic and each.grid.bits == 4 for each in old.values())


@pytest.mark.parametrize("release", ["2.14", "2.7"])
def test_an_older_runtime_runs_the_result(release):
    data = CNN if release == "2.7" else TRANSFORMER
    result = quantize(data, inputs=drawn(data), oldest_runtime=release, verify=False)
    assert len(result.data) < 0.7 * len(data) and snr_in(release, data, result.data)[0] > 26


def is_all_integer(data):
    nodes = [node for node in load(data).nodes() if not is_edge(node)]
    return not any(v and v.dtype.is_float for n in nodes for v in (*n.inputs, *n.outputs))


@both
def test_for_micro_the_result_is_all_integer_and_right(data):
    pytest.importorskip("tflite_micro")
    result = quantize(data, inputs=drawn(data), target="micro", verify=False)
    assert result.report.quantization.runtime == "micro" and is_all_integer(result.data)
    assert snr_in("micro", data, result.data)[0] > 27


@both
def test_vela_takes_all_but_the_edges(data):
    result = quantize(data, inputs=drawn(data), target="ethos-u55", verify=False).data
    assert is_all_integer(result) and snr(data, result, runner=lambda *a: run(*a, False)) > 25
    edges = [node.kind for node in load(result).nodes() if is_edge(node) and node.op != "RESHAPE"]
    assert sorted(in_vela(result)[0]) == sorted(edges)


def test_16_bits_serve_only_a_budget_that_needs_them():
    def types(min_snr):
        result = quantize(MLP, inputs=drawn(MLP), target="ethos-u55", min_snr=min_snr, verify=False)
        assert snr(MLP, result.data) > min_snr - 1
        return {each.dtype for each in load(result.data).main.values}

    assert DType.INT16 not in types(20) and DType.INT16 in types(36)
    with pytest.raises(BudgetError, match=r"reaches 80.0 dB: the most faithful reaches [34]\d"):
        types(80)


def test_the_gpu_runs_the_result_whole_and_right(monkeypatch):
    def lacking(_):
        raise Unavailable("no GPU was found")

    # Starting one takes seconds, so once will do.
    monkeypatch.setattr("circlepass.quantizer.measuring.destination", lacking)
    result = quantize(MLP, inputs=drawn(MLP), target="gpu", max_size=44_000, verify=False)
    assert any("int4" in each.precision for each in result.report.quantization.layers)
    assert "Not measured in gpu: no GPU was found." in result.report.notes
    reached, log = snr_in("gpu", MLP, result.data)
    assert "on the CPU" not in log and reached > snr(MLP, result.data) - 1 > 18
