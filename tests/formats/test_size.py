"""Smaller files: what is stored once, and what a limit on the size takes out."""

from functools import cache

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from circlepass import BudgetError, UsageError, optimize
from circlepass.formats import load, pack
from circlepass.formats.byte_account import byte_account
from circlepass.formats.stripping import EXTRAS
from circlepass.ir import DType, Quantization
from tests.support import SHARED, build, needs_shared, raw, run, samples, tensor, weights
from tests.support.command import invoke, refusal, valid
from tests.support.layers import C, fc, int8
from tests.support.npu import in_vela
from tests.support.parity import interface, random_inputs
from tests.support.runtimes import run_in

STAYING = {"TFLITE_METADATA": b"labels", "reduced_precision_support": b"no", "mine": b"own"}
GOING = {"CONVERSION_METADATA": bytes(99), "min_runtime_version": b"2.3.0", "debug_metadata": b"x"}


def layers(op, x, dead=()):
    for seed in range(4):
        scheme = Quantization.of(0.002 + np.abs(weights(16, seed=seed)) / 999)
        steps = 30 * weights(16, 1, 1, 16, seed=seed)
        steps[list(dead) * (seed == 0)] = 0
        kernel = op.constant(steps, DType.INT8, scheme)
        bias = op.constant(np.zeros(16), DType.INT32, Quantization.of(scheme.scale / 8))
        like = tensor(x.shape, DType.INT8, 1 / 8, seed)
        x = op.CONV_2D(x, kernel, bias, stride_h=1, stride_w=1, like=like)
    return x


@cache
def converted():
    """A file with all that a converter adds, and with nothing stored once."""
    graph = load(build(layers, tensor((1, 4, 4, 16), DType.INT8, 1 / 8))).main
    model = raw.unpack(samples.with_signatures(graph))
    model.description = "converted by a test"
    model.subgraphs[0].tensors.append(schema.TensorT(shape=[1], name="unused"))
    for each in model.subgraphs[0].tensors:
        each.name = f"model/a long path/{each.name}"
        each.shapeSignature = each.shape
        each.quantization = each.quantization or schema.QuantizationParametersT()
        each.quantization.min, each.quantization.max = [-len(each.name)], [each.buffer]
        data = model.buffers[each.buffer].data
        each.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(data))
    data = samples.with_metadata(raw.repack(model), **STAYING, **GOING)
    return samples.with_zip(data, labels=b"cat\ndog")


@cache
def limited(limit=None):
    return optimize(converted(), passes=[], max_size=limit, verify=False)


def for_micro(source, limit=None):
    return optimize(source, target="micro", max_size=limit, verify=False)


def test_storing_equals_once_loses_nothing():
    data = limited().data
    assert raw.contents(data) == raw.contents(converted())
    assert len(data) < len(converted()) - 7 * 16 * 8 - 3 * 16 * 4


def test_constants_that_a_custom_operator_may_write_to_are_not_shared():
    def body(op, x):
        return [op.call("CUSTOM:Count", x, np.full(8, 7, np.int32), like=x) for _ in range(2)]

    model = raw.unpack(build(body, (2,)))
    model.buffers.append(model.buffers[-1])
    model.subgraphs[0].tensors[model.subgraphs[0].operators[1].inputs[1]].buffer += 1
    assert pack(load(raw.repack(model))).to_bytes().count(np.full(8, 7, np.int32).tobytes()) == 2


def test_the_least_file_keeps_interface_signatures_metadata_and_attached_files():
    result, before = limited("least"), converted()
    assert list(result.report.stripped) == [each.name for each in EXTRAS]
    assert sum(result.report.stripped.values()) == len(limited().data) - len(result.data)
    assert interface(result.data) == interface(before)
    assert raw.metadata(result.data) == STAYING
    assert raw.associated_files(result.data) == {"labels": b"cat\ndog"}
    model = raw.unpack(result.data)
    assert [each.signatureKey for each in model.signatureDefs] == [b"key0"]
    tensors = model.subgraphs[0].tensors
    assert len(tensors) == 13 and not model.description
    assert sum(bool(each.name) for each in tensors) == 2
    assert sum(each.quantization.min is not None for each in tensors) == 2
    assert optimize(result.data, max_size="least", verify=False).data == result.data


@pytest.mark.parametrize("runtime", ["litert", "micro", "onert", "2.7"])
def test_runtimes_give_the_same_from_the_least_file(runtime):
    inputs = random_inputs(converted())
    before, after = (run_in(runtime, each, inputs) for each in (converted(), limited("least").data))
    assert np.ptp(before[0]) > 9
    np.testing.assert_array_equal(after, before)


def test_vela_compiles_the_least_file():
    assert in_vela(limited("least").data) == in_vela(converted())


def test_only_what_is_needed_goes():
    size, gone = len(limited().data), []
    assert limited(size).data == limited().data and not limited(size).report.changed
    for extra in EXTRAS:
        result = limited(size - 1)
        gone.append(extra.name)
        assert list(result.report.stripped) == gone and len(result.data) < size
        size = len(result.data)
    assert limited(size).data == limited("least").data


def test_a_limit_that_cannot_be_met_writes_nothing_and_gives_the_least(tmp_path):
    least, path, output = len(limited("least").data), tmp_path / "in", tmp_path / "out.tflite"
    path.write_bytes(converted())
    line = refusal("run", path, "-o", output, "--max-size", least - 1, "--no-verify", status=1)
    assert f"the least is {least:,}, with " in line and "1,088 of weights" in line
    assert "quantize" not in line and not output.exists()


def test_a_float_model_that_does_not_fit_is_sent_to_the_quantizer():
    data = build(lambda op, x: op.FULLY_CONNECTED(x, weights(64, 64), None), (1, 64))
    with pytest.raises(BudgetError, match="circlepass quantize"):
        optimize(data, max_size="8KB", verify=False)


def test_each_report_lists_what_went_and_the_stripped_file_is_verified(tmp_path):
    path, reports = tmp_path / "in", [tmp_path / "r.json", tmp_path / "r.html"]
    path.write_bytes(limited().data)
    options = [word for each in reports for word in ("--report", each)]
    text = invoke("run", path, "-o", path, "--pass", "fuse_gelu", "--max-size", "least", *options)
    document = valid(reports[0].read_text(), "report")
    assert document["stripped"] == limited("least").report.stripped
    assert document["verification"]["status"] == "verified"
    assert document["after"]["bytes"] == path.stat().st_size
    assert all("names of inner tensors" in each for each in (text.output, reports[1].read_text()))


@pytest.mark.parametrize("make", [samples.looping_model, samples.stateful_model])
def test_loops_and_variables_run_without_inner_names(make):
    whole, least = (optimize(make(), max_size=each, verify=False) for each in (None, "least"))
    inputs = random_inputs(whole.data)
    assert len(least.data) < len(whole.data)
    np.testing.assert_array_equal(run(least.data, inputs), run(whole.data, inputs))


def test_a_memory_plan_outlasts_the_stripping():
    model = load(converted())
    model.main.offsets = {node.output: 256 * n for n, node in enumerate(model.main.nodes, 1)}
    model.main.changed = True
    graph = load(optimize(pack(model).to_bytes(), [], False, max_size="least").data).main
    assert [graph.offsets[node.output] for node in graph.nodes] == [256, 512, 768, 1024]


def test_under_a_limit_no_optional_rewrite_grows_the_file():
    data = build(lambda op, x: op.ADD(x, op.MUL(weights(64, 1), weights(1, 16))), (64, 16))
    assert len(for_micro(data).data) > len(data) + 2000
    assert for_micro(data, "1MB").data == data


def test_under_a_limit_a_needed_lowering_may_grow_the_file():
    data = build(lambda op, x: fc(op, x, int8), (1, C))
    result = for_micro(data, "1MB")
    assert result.report.before.runs == "no" and result.report.after.runs == "yes"


def test_under_a_limit_a_dead_channel_stays_if_its_layer_would_need_new_zero_points():
    def body(op, x):
        return layers(op, x, dead=[3])

    data = build(body, tensor((1, 4, 4, 16), DType.INT8, 1 / 8))
    assert len(for_micro(data).data) > len(data)
    assert for_micro(data, "1MB").data == data


def test_the_account_adds_up_to_the_file():
    for data, zero_points in ((converted(), 8 * 128), (limited().data, 128)):
        account = byte_account(load(data), len(data))
        assert sum(account.values()) == len(data)
        assert 0 < account["quantization"] - zero_points - 8 * 64 < 200
        assert account["metadata"] == sum(map(len, (STAYING | GOING).values()))


@needs_shared
def test_a_bundle_takes_no_limit():
    with pytest.raises(UsageError, match="for one model"):
        optimize(SHARED / "models/bundles/llama.litertlm", max_size="least")


@needs_shared
@pytest.mark.parametrize(
    ("name", "most"), [("vww_96_int8", 54_288), ("pretrainedResnet_quant", 86_352)]
)
def test_the_least_is_below_what_was_done_by_hand(name, most):
    path = SHARED / f"models/public/mlcommons__tiny/{name}.tflite"
    data = for_micro(path, "least").data
    assert len(data) < most
    assert for_micro(data, "least").data == data
