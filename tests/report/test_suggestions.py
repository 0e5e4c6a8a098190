"""The options that a report suggests do what it says of them."""

import shlex

import numpy as np
import pytest

import circlepass
from circlepass.ir import DType
from circlepass.pipeline import history
from tests.passes.legalize.test_unroll_lstm import lstm
from tests.support import build, tensor, weights
from tests.support.command import invoke, valid
from tests.support.npu import codes


def between_floats(op, x):
    inner = op.TANH(op.QUANTIZE(x, like=codes(x.shape)), like=tensor(x.shape, DType.INT8, 1 / 128))
    return op.DEQUANTIZE(inner)


def spread(op, x):
    return op.TANH(op.BROADCAST_TO(x, [4, 8]))


def flattened(op, x):
    return op.ADD(op.FILL(op.SHAPE(x, out_type=DType.INT32), 2.0, like=x), x)


def fake_quantized(op, x):
    return op.TANH(op.FAKE_QUANT(flattened(op, x), min=-1.0, max=1.0, num_bits=8))


CASES = {
    "lossy pass": (lstm(), "gpu", "--also unroll_unidirseqlstm", "state starts at zero"),
    "batch": (build(spread, (-1, 8)), "gpu", "--input-shape x0=1,8", "only those sizes"),
    "sizes": (build(flattened, (-1, -1, 4)), "gpu", "--input-shape x0=1,32,4", "only those sizes"),
    "both": (
        build(fake_quantized, (-1, 8)),
        *("micro", "--input-shape x0=1,8 --also remove_fakequant", "remove_fakequant is lossy"),
    ),
    "types": (
        build(between_floats, (1, 8)),
        *("ethos-u55", "--input-type int8 --output-type int8", "int8 inputs and outputs"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_suggested_options_leave_nothing(case, tmp_path):
    data, target, options, cost = CASES[case]
    (path := tmp_path / "in").write_bytes(data)
    json, page = tmp_path / "r.json", tmp_path / "r.html"
    command = "run", path, "-o", tmp_path / "out", "--target", target, "--no-verify"
    said = invoke(*command, "--report", json, "--report", page).stdout
    last = valid(json.read_text(), "report")["suggestions"][-1]
    assert (last["options"], last["runs"]) == (shlex.split(options), "yes")
    assert cost in " ".join(last["costs"])
    for text in (said, page.read_text()):
        assert f"With `{options}`, {target} runs the whole model." in text
    invoke(*command, *last["options"], "--report", json)
    report = valid(json.read_text(), "report")
    assert report["placement"]["after"] == {"runs": "yes", "faults": []}
    assert report["suggestions"] == []


def test_naming_the_default_target_is_tried_too():
    def body(op, x):
        return op.FULLY_CONNECTED(x, op.DEQUANTIZE(np.float16(weights(256, 256))), None)

    data = build(body, (1, 256), format="circle")
    suggestion = circlepass.optimize(data, verify=False).report.suggestions[-1]
    assert (suggestion.options, suggestion.runs) == (["--target", "onert"], "yes")
    size = len(circlepass.optimize(data, target="onert", verify=False).data)
    assert f"The file grows to {size:,} bytes." in suggestion.costs


def test_what_cannot_help_is_not_suggested_and_costs_few_runs(monkeypatch):
    runs, rewrite = [], history.rewrite
    monkeypatch.setattr(history, "rewrite", lambda *given: runs.append(1) or rewrite(*given))
    for shape, dtype, count in [
        ((1, 8), DType.FLOAT32, 1),
        ((-1, 8), DType.FLOAT32, 1),
        ((1, 8), DType.INT64, 1),
        ((-1, 8), DType.INT64, 2),
    ]:
        runs.clear()
        data = build(lambda op, x: op.SIN(x), tensor(shape, dtype))
        report = circlepass.optimize(data, target="micro", verify=False).report
        assert (report.suggestions, len(runs)) == ([], count)
        assert bool(report.obstacles) == (dtype is DType.INT64)
