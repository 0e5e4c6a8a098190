"""Real exporters' models, public files and reported faults, through the whole product."""

import json

import numpy as np
import pytest

import circlepass
from circlepass.formats import pack
from circlepass.ops import settle_shapes
from circlepass.rewrite.registry import builtin_passes
from circlepass.targets.litert.cpu import TARGET as LITERT
from circlepass.verify.metrics.comparable import with_float_weights
from circlepass.verify.models import verify_models
from tests.support import assert_same_values, ops_of, raw, run, run_passes, shared_files
from tests.support.parity import interface

pytestmark = pytest.mark.sweep


def estimated_time(data):
    graphs = circlepass.load(data).entry_graphs
    for graph in graphs:
        settle_shapes(graph)
    return sum(LITERT.cost.total(graph.nodes) for graph in graphs)


def manifest(path):
    return json.loads((path.parent / "manifest.json").read_text())[path.stem]


def assert_agrees_with_its_source(path, data):
    recorded = np.load(path.with_suffix(".npz"))
    inputs = [recorded[f"in/{value.name}"] for value in circlepass.load(data).main.inputs]
    before = run(path.read_bytes(), inputs)
    for number, output in enumerate(run(data, inputs)):
        wanted = recorded[f"out/{number}"].astype(float)
        # A quantized export is only so close to its source. It must not get further from it.
        slack = 0 if manifest(path)["tight"] else 1.5 * np.abs(before[number] - wanted).max()
        np.testing.assert_allclose(output, wanted, rtol=0, atol=2e-5 + slack)


@shared_files("models/exporters")
@pytest.mark.parametrize("passes", [["fuse_gelu"], None], ids=["fuse_gelu", "default"])
def test_exporters_models(path, passes):
    result, facts = circlepass.optimize(path, passes), manifest(path)
    assert result.report.verification.status in ("verified", "unchanged")
    if passes is None:
        circlepass.assert_parity(path, result.data, strict=True)
    assert_agrees_with_its_source(path, result.data)
    assert interface(result.data) == interface(path.read_bytes())
    ops = ops_of(result.data)
    shared_gates = int("erf_shared_cdf" in facts["outputs"])
    if "int8" not in path.stem:
        assert ops["GELU"] == facts["gelu_sites"] - shared_gates
    assert sum(ops[kind] for kind in ("Erf", "FlexErf", "Erfc")) == (shared_gates if passes else 0)
    assert ops.total() <= facts["ops"]
    assert circlepass.optimize(result.data, passes, verify=False).data == result.data


@shared_files("models/quantized")
def test_integer_models_draw_no_false_alarm(path):
    named = ["decompose_hardswish"] if "hard_swish" in path.stem else None
    result = circlepass.optimize(path, named)
    assert result.report.verification.status in ("verified", "unchanged")
    if result.report.changed:
        circlepass.assert_parity(path, result.data, strict=True)


@shared_files("models/public")
def test_public_models_keep_interface_metadata_and_values(path):
    data = path.read_bytes()
    result = circlepass.optimize(path)
    assert interface(result.data) == interface(data)
    assert raw.associated_files(result.data) == raw.associated_files(data)
    before, after = raw.metadata(data), raw.metadata(result.data)
    assert after.keys() == before.keys()
    assert {name for name in before if after[name] != before[name]} <= {
        "min_runtime_version",
        "NPU_BYTE_CODE",
    }
    is_flex = any(kind.startswith("Flex") for kind in ops_of(data))  # Each may take many builtins.
    if not is_flex and ops_of(result.data).total() > ops_of(data).total():
        assert estimated_time(result.data) < estimated_time(data)
    assert circlepass.optimize(result.data, verify=False).data == result.data
    if path.name == "ff.tflite":
        assert result.report.after.operators["GELU"] == 1
        assert result.report.verification.method == "whole_model"


@shared_files("models/public")
def test_public_models_that_ran_give_the_same_outputs_after_load_and_save(path, tmp_path):
    circlepass.save(circlepass.load(path), tmp_path / "saved")
    result = verify_models(
        circlepass.load(path), circlepass.load(tmp_path / "saved"), "litert", None
    )
    entries = json.loads((path.parents[1] / "manifest.json").read_text())
    (entry,) = (each for each in entries if each["file"] == f"{path.parent.name}/{path.name}")
    if entry["litert"] == "runs":
        assert (result.status, result.max_abs_error) == ("verified", 0)


def without_dynamic_rounding(data):
    """A dynamic-range layer rounds its input, which the same weights as floats do not."""
    return pack(with_float_weights(circlepass.load(data), {})).to_bytes()


@shared_files("models/reports")
def test_reported_faults_do_not_recur(path):
    data = path.read_bytes()
    exact = [each for each in builtin_passes().values() if not each.losses]
    for passes in (None, *([each] for each in exact)):
        after, outcome = run_passes(data, passes)
        # tests/passes/convert/flex holds the others against TensorFlow's values.
        if outcome.rewrites and not any(kind.startswith("Flex") for kind in ops_of(data)):
            assert_same_values(*map(without_dynamic_rounding, (data, after)))
    assert interface(run_passes(data)[0]) == interface(data)


@shared_files("models/pitfalls")
def test_pitfalls_keep_their_values_on_the_inputs_that_show_them(path):
    data, recorded = path.read_bytes(), np.load(path.with_suffix(".npz"))
    inputs = [recorded[f"in/{value.name}"] for value in circlepass.load(data).main.inputs]
    assert_same_values(data, circlepass.optimize(path).data, inputs)
