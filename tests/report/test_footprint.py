"""What the report says for a small device."""

import importlib.util
import json
from pathlib import Path

import jsonschema
import pytest

from circlepass.errors import MismatchError
from circlepass.formats import load
from circlepass.ir import DType
from circlepass.pipeline import Job, run_job
from circlepass.report.inspection import inspection
from circlepass.report.inspection_text import inspection_text
from circlepass.report.text import plain
from circlepass.targets.micro.arena import arena_of
from tests.support.models import build, tensor
from tests.support.npu import IMAGE, coded, codes, conv, filters, in_vela

SCHEMA = json.loads((Path(__file__).parents[2] / "schema/report.schema.json").read_text())
STRIDED = coded(lambda op, x: conv(op, x, (5, 5), stride=4), IMAGE)


def report_on(data, target="ethos-u55", **settings):
    return run_job(data, Job(target=target, **settings))[1]


def test_velas_figures_are_reported_and_choose_nothing(tmp_path, monkeypatch):
    pytest.importorskip("ethosu")
    packed, report = run_job(STRIDED, Job(target="ethos-u55"))
    cycles, facts = in_vela(packed.to_bytes())[1], report.to_dict()
    jsonschema.validate(facts, SCHEMA)
    before, after = facts["footprint"]["before"], facts["footprint"]["after"]
    assert (before["cpu_operators"], after["cpu_operators"], after["cycles"]) == (1, 0, cycles)
    assert f"{cycles:,}" in repr(report) and "no cycles for the CPU" in repr(report)
    report.save(tmp_path / "report.html")
    assert f"0 → {cycles:,}" in (tmp_path / "report.html").read_text()

    monkeypatch.setattr(importlib.util, "find_spec", lambda *_: None)
    same, without = run_job(STRIDED, Job(target="ethos-u55"))
    assert without.footprint is None and same.to_bytes() == packed.to_bytes()


def test_a_file_that_vela_refuses_is_said_so():
    pytest.importorskip("ethosu")
    report = report_on(coded(lambda op, x: op.GREATER(op.TANH(x), x), IMAGE))
    assert "Vela fails on the original and the result: Non-passthrough operation" in repr(report)
    assert "Vela, which rejects the file" in report.obstacles[0]
    report.obstacles.clear()  # As if the tables did not know.
    assert repr(report).splitlines()[-1].startswith("Vela fails on the result. ")


def test_the_arena_is_reported_and_plotted_unverified_and_without_the_wheel(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda *_: None)
    data = build(lambda op, x: op.RELU(op.ADD(op.ADD(x, x), op.TANH(x))), (64, 64))
    packed, report = run_job(data, Job(target="micro", verify=False))
    before, after = report.footprint.before, report.footprint.after
    assert before.arena_bytes == arena_of(load(data)).enough > after.arena_bytes
    assert after.arena_bytes == arena_of(load(packed.to_bytes())).enough
    assert [each.bytes >> 14 for each in before.live] == [2, 3, 3, 2]
    jsonschema.validate(report.to_dict(), SCHEMA)
    monkeypatch.undo()
    report.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "before, operator 1, TANH: 49,152 bytes" in page and page.count('"series c') == 2


def test_an_unknown_kernel_leaves_the_arena_open():
    data = build(lambda op, x: op.call("CUSTOM:Mine", x, like=x), (64, 64))
    report = report_on(data, "micro", verify=False)
    assert report.footprint.after.arena_bytes is None
    assert "plus what is needed for Mine" in repr(report)


def test_inspect_shows_the_arena_and_its_peak():
    facts = inspection(load(build(lambda op, x: op.ADD(op.NEG(x), op.TANH(x)), (64, 64))))
    schema = Path(__file__).parents[2] / "schema/inspect.schema.json"
    jsonschema.validate(facts, json.loads(schema.read_text()))
    arena, peak = facts["arena"], facts["arena"]["peak"]
    assert arena["bytes"] == arena["wheel_bytes"] == 49_152 + arena["persistent_bytes"]
    assert (peak["operator"], peak["bytes"], len(peak["tensors"])) == ("TANH", 49_152, 3)
    assert sum(facts["bytes_by_purpose"].values()) == facts["bytes"]
    assert "49,152 bytes at operator 1, TANH" in plain(inspection_text("m", facts))


def test_without_a_check_no_tool_is_asked():
    assert report_on(STRIDED, verify=False).footprint is None


def embedding(op, ids, mask):
    rows = op.GATHER(filters(10, 4), ids)
    kept = op.QUANTIZE(op.CAST(mask, like=tensor((1, 4))), like=codes((1, 4)))
    return op.DEQUANTIZE(op.MUL(rows, kept))


def test_the_edges_are_no_obstacles():
    data = coded(embedding, tensor((1, 4), DType.INT32), tensor((1, 4), DType.INT32))
    assert report_on(data, strict=True).obstacles == []


def test_another_operator_on_the_cpu_is_one():
    data = coded(lambda op, x, at: op.GATHER(op.TANH(x), at), (10, 4), tensor((2,), DType.INT32))
    assert report_on(data, verify=False).obstacles == ["ethos-u55 has no GATHER (1 operator left)."]
    with pytest.raises(MismatchError, match="strict, and ethos-u55 has no GATHER"):
        report_on(data, strict=True)


def test_a_float_model_is_to_be_quantized_first():
    data = build(lambda op, x: op.GELU(op.ADD(x, x)), (1, 8))
    report = report_on(data)
    assert report.after.operators == {"ADD": 1, "GELU": 1} and report.footprint is None
    [advice] = report.obstacles
    assert "`circlepass quantize`" in advice
    assert "ethos-u55" not in inspection(load(data))["targets"]
    assert "ethos-u55" in inspection(load(STRIDED))["targets"]
