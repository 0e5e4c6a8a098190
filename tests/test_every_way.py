"""Each way to run circlepass ends well on every public file, and on a model with state."""

import numpy as np
import pytest

import circlepass
from circlepass.cli.luci.switches import O1
from circlepass.rewrite.registry import builtin_passes
from circlepass.targets import target_names
from tests.support import assert_same_values, ops_of, samples, shared_files
from tests.support.command import invoke

STATEFUL = samples.stateful_model()
INPUTS = [np.linspace(-1, 2, 16, dtype=np.float32).reshape(samples.SHAPE)]
NPUS = [name for name in target_names() if name.startswith("ethos")]
WAYS = [["--pass", "fuse_gelu"], *(["--target", n] for n in target_names() if n not in NPUS)]


def run_every_way(path, out):
    # The NPUs share their code, so each file meets one of them.
    npu = NPUS[len(path.read_bytes()) // 16 % len(NPUS)]
    for way in (*WAYS, ["--target", npu]):
        invoke("run", path, "-o", out, *way, "--no-verify")
        yield out.read_bytes()
    invoke("circle2circle", *(f"--{name}" for name in O1), "--disable_validation", path, out)
    yield out.read_bytes()


@pytest.mark.sweep
@shared_files("models/public")
def test_public_files(path, tmp_path):
    signatures = [each.key for each in circlepass.load(path).signatures]
    for data in run_every_way(path, tmp_path / "out"):
        assert [each.key for each in circlepass.load(data).signatures] == signatures


def test_a_model_with_state_in_every_way(tmp_path):
    (path := tmp_path / "in.tflite").write_bytes(STATEFUL)
    for data in run_every_way(path, tmp_path / "out"):
        assert ops_of(data)["ASSIGN_VARIABLE"] == 2
        assert_same_values(STATEFUL, data, INPUTS, tolerance=1e-4)


def test_fuse_gelu_is_verified_on_a_model_with_state():
    report = circlepass.optimize(STATEFUL, ["fuse_gelu"], strict=True).report
    assert report.after.operators["GELU"] == 3


@pytest.mark.parametrize("name", builtin_passes())
def test_each_pass_alone_on_a_model_with_state(name):
    result = circlepass.optimize(STATEFUL, [name], verify=False, explain=True)
    assert ops_of(result.data)["ASSIGN_VARIABLE"] == 2
    if result.report.changed:
        assert_same_values(STATEFUL, result.data, INPUTS, tolerance=1e-4)
