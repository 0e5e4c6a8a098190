from functools import cache

import numpy as np
import pytest

from circlepass import BudgetError, ModelError, UsageError, quantize
from circlepass.formats import load, pack
from circlepass.ir import Buffer, DType, Metadata, Model, Signature, Value
from circlepass.quantizer import job
from circlepass.quantizer.samples import Split
from tests.support import build, tensor, weights
from tests.support.command import invoke, refusal, valid
from tests.support.models import graph_of
from tests.support.quantizing import CNN, MLP, TRANSFORMER, dense, drawn, mlp, snr

SAMPLES = drawn(MLP)


@cache
def quantized(data=MLP, **request):
    return quantize(data, inputs=drawn(data), verify=False, **request)


@pytest.mark.parametrize("data", [MLP, CNN, TRANSFORMER], ids=["MLP", "CNN", "transformer"])
def test_by_default_the_result_has_8_bits_and_30_db_and_says_so_truly(data):
    result = quantized(data)
    assert snr(data, result.data) > 29 and len(result.data) < 0.65 * len(data)
    held_out = [each[None] for each in Split(drawn(data), load(data)).held_out]
    [told] = result.report.quantization.snr.values()
    assert told == pytest.approx(snr(data, result.data, held_out), abs=0.01) and told >= 30
    assert not any(v.dtype is DType.INT16 for v in load(result.data).main.values)


def test_a_higher_budget_leaves_more_in_float_and_is_met():
    low, high = quantized(MLP), quantized(min_snr=46)
    assert snr(MLP, low.data) < 45 < snr(MLP, high.data)
    assert len(high.data) < 0.55 * len(MLP)
    assert sum(each.is_chosen for each in high.report.quantization.candidates) == 1


def test_more_bytes_buy_more_fidelity():
    small, large = quantized(max_size=32_000), quantized(max_size=44_000)
    assert len(small.data) <= 32_000 < len(large.data) <= 44_000
    assert any("int4" in each.precision for each in small.report.quantization.layers)
    assert 14 < snr(MLP, small.data) < snr(MLP, large.data) - 2


def test_a_file_is_stripped_before_it_loses_precision():
    whole = quantized(max_size=1_000_000)
    tight = quantized(max_size=len(whole.data) - 50)
    assert tight.report.stripped and not whole.report.stripped
    assert tight.report.quantization.snr == whole.report.quantization.snr


def test_the_same_samples_give_the_same_bytes_however_they_come():
    stacked = {"x0": np.stack([each["x0"] for each in SAMPLES])}
    for inputs in (stacked, iter(SAMPLES)):
        assert quantize(MLP, inputs=inputs, verify=False).data == quantized(MLP).data


def test_samples_that_are_held_out_take_no_part_in_calibration():
    held = [each[None][0] for each in Split(SAMPLES, load(MLP)).held_out]
    is_held = [any((each["x0"] == other).all() for other in held) for each in SAMPLES]
    assert sum(is_held) == 4

    def weights_with(flags):
        inputs = [{"x0": s["x0"] * (-1 if f else 1)} for s, f in zip(SAMPLES, flags, strict=True)]
        model = load(quantize(MLP, inputs=inputs, verify=False).data)
        return next(v.array for v in model.main.values if v.shape == (128, 128)).tobytes()

    assert weights_with(is_held) == weights_with([False] * 16) != weights_with(is_held[::-1])


def test_a_metric_stands_in_for_the_snr():
    def closeness(expected, actual):
        return -max(np.abs(a["y0"] - b["y0"]).max() for a, b in zip(expected, actual, strict=True))

    result = quantize(MLP, inputs=SAMPLES, metric=closeness, min_snr=-0.004, verify=False)
    assert -0.004 <= result.report.quantization.score < 0
    assert snr(MLP, result.data) > snr(MLP, quantized(MLP).data) + 6


def test_the_budget_is_held_against_the_written_file(monkeypatch):
    def with_ballast(data, settings):
        model = load(data)
        model.metadata.append(Metadata("ballast", Buffer.of(bytes(3000))))
        return run_job(pack(model).to_bytes(), settings)

    run_job = job.run_job
    monkeypatch.setattr(job, "run_job", with_ballast)
    limit = len(quantized(max_size=44_000).data) + 100
    assert len(quantize(MLP, inputs=SAMPLES, max_size=limit, verify=False).data) <= limit


def test_budgets_that_cannot_be_met_together_say_what_can_be_had():
    with pytest.raises(BudgetError, match=r"reaches 40.0 dB within 32,000 bytes: .* \d\d\.\d dB"):
        quantized(min_snr=40, max_size=32_000)


def test_signatures_share_their_weights_and_metadata_is_kept():
    graphs = [graph_of(mlp, (rows, 64)) for rows in (8, 1)]
    signatures = [
        Signature(key, graph, [("x", graph.inputs[0])], [("y", graph.outputs[0])])
        for key, graph in zip(("prefill", "decode"), graphs, strict=True)
    ]
    data = pack(Model("tflite", graphs, signatures, [Metadata("labels", Buffer.of(b"cat"))]))
    samples = [{"prefill/x": each["x0"], "decode/x": each["x0"][:1]} for each in SAMPLES]
    result = quantize(data.to_bytes(), inputs=samples, verify=False)
    model = load(result.data)
    assert result.report.quantization.snr.keys() == {"y", "decode/y"}
    assert len(result.data) < data.size / 2.5
    assert [(s.key, s.inputs[0][0], s.outputs[0][1].dtype) for s in model.signatures] == [
        (key, "x", DType.FLOAT32) for key in ("prefill", "decode")
    ]
    assert [(e.name, e.buffer.raw.tobytes()) for e in model.metadata] == [("labels", b"cat")]
    with pytest.raises(UsageError, match="too few samples feed the signature 'decode'"):
        quantize(data.to_bytes(), inputs=[{"prefill/x": each["x0"]} for each in SAMPLES])


def tied(op, ids):
    table = op.constant(weights(64, 256))
    return op.FULLY_CONNECTED(op.TANH(op.GATHER(table, ids)), table, None)


def looped(op, x):
    def step(op, count, x):
        return op.ADD(count, 1), op.TANH(dense(op, x, 128))

    count = tensor((), DType.INT32)
    graphs = {
        "cond_subgraph": graph_of(lambda op, count, x: op.LESS(count, 2), count, x),
        "body_subgraph": graph_of(step, count, x),
    }
    return op.node("WHILE", [0, x], graphs, [count, x]).outputs[1]


def in_float16(op, x):
    kernel = op.DEQUANTIZE(Value.constant(np.float16(weights(128, 128))))
    return op.FULLY_CONNECTED(x, kernel, None)


@pytest.mark.parametrize(
    ("data", "share"),
    [
        (build(tied, tensor((-1, -1), DType.INT64)), 0.33),
        (build(looped, (4, 128)), 0.33),
        (build(in_float16, (-1, 128)), 0.65),
        (build(mlp, (8, 64), format="circle"), 0.33),
    ],
    ids=["tied weights at dynamic sizes", "a loop", "float16 weights", "Circle"],
)
def test_other_shapes_of_model(data, share):
    result = quantized(data)
    assert len(result.data) < share * len(data) and snr(data, result.data) > 29
    assert result.data[4:8] == data[4:8]


def test_what_has_no_integer_form_is_named():
    data = build(lambda op, x: dense(op, op.CUMSUM(dense(op, x, 16), 1), 16), (4, 16))
    result = quantized(data, target="micro")
    assert "stay in float: 1 CUMSUM" in str(result.report) and snr(data, result.data) > 29


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"inputs": SAMPLES[:3]}, "at least 4 samples"),
        ({"inputs": [*SAMPLES, {"x0": np.full((8, 64), np.nan)}]}, "not finite"),
        ({"inputs": [*SAMPLES, {"x0": np.zeros((8, 63))}]}, "shape"),
        ({"min_snr": float("nan")}, "finite number"),
        ({"max_size": "13MB"}, "finite number"),
        ({"max_size": 0}, "1 byte or more"),
        ({"metric": len}, "needs min_snr"),
        ({"metric": lambda *_: "good", "min_snr": 1}, "return a number"),
        ({"skip": ["fuse_gelo"]}, "did you mean"),
    ],
)
def test_a_wrong_request_is_refused(keywords, message):
    with pytest.raises(UsageError, match=message):
        quantize(MLP, **{"inputs": SAMPLES, "verify": False} | keywords)


def test_a_model_that_cannot_be_quantized_is_refused():
    with pytest.raises(ModelError, match="quantized already"):
        quantize(quantized(MLP).data, inputs=SAMPLES)
    with pytest.raises(ModelError, match="no weights that can be quantized"):
        quantize(build(lambda op, x: op.TANH(x), (8, 64)), inputs=SAMPLES, verify=False)
    wild = [each | {"x0": each["x0"] + 1000} for each in drawn(TRANSFORMER)]
    with pytest.raises(ModelError, match="does not run on these samples"):
        quantize(TRANSFORMER, inputs=wild)


@pytest.fixture
def words(tmp_path):
    (tmp_path / "in.tflite").write_bytes(MLP)
    np.savez(tmp_path / "samples.npz", x0=np.stack([each["x0"] for each in SAMPLES]))
    paths = [tmp_path / name for name in ("in.tflite", "out.tflite", "samples.npz")]
    return "quantize", paths[0], "-o", paths[1], "--inputs", paths[2]


def test_the_command_writes_the_model_and_its_reports(words, tmp_path):
    reports = ["--report", tmp_path / "r.json", "--report", tmp_path / "r.html"]
    printed = invoke(*words, "--strict", *reports).stdout
    assert "on 4 samples that took no part in calibration" in printed
    assert words[3].read_bytes() == quantized(MLP).data
    report = valid((tmp_path / "r.json").read_text(), "report")
    assert report["before"]["bytes"] == len(MLP)
    assert report["after"]["bytes"] == words[3].stat().st_size
    assert len(report["quantization"]["layers"]) == 4


def test_a_budget_that_is_not_met_writes_nothing_and_exits_with_1(words):
    line = refusal(*words, "--max-size", "1.5KiB", "--no-verify", status=1)
    assert "no file fits into 1,536 bytes: the smallest has 2" in line
    assert not words[3].exists()
    assert "takes bytes" in refusal(*words, "--max-size", "small")
