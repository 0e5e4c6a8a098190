"""A default rewrite that fails its check is left out, and the run goes on."""

import os

import pytest

import circlepass
from circlepass import MismatchError
from circlepass.ir import DType
from circlepass.rewrite import Numbers, Pass, Rule, Stage, registry
from tests.support import assert_same_values, build, ops_of, tensor
from tests.support.command import invoke, refusal
from tests.support.samples import SHAPE, gelu_chain


class SineAsTanh(Rule):
    roots = ("SIN",)

    def rewrite(self, op, node):
        return op.TANH(node.inputs[0])


@pytest.fixture
def ship(monkeypatch):
    """Makes a rule part of the default pipeline, as if circlepass came with it."""

    def add(rule):
        families, pipeline = registry.families(), registry._pipeline()
        monkeypatch.setattr(registry, "_families", lambda: families | {"": [Pass("own", "", rule)]})
        monkeypatch.setattr(registry, "_pipeline", lambda: (*pipeline, "own"))

    return add


def sines(count):
    def body(op, x):
        for _ in range(count):
            x = op.TANH(op.SIN(x))
        return gelu_chain(op, x)

    return build(body, SHAPE)


@pytest.mark.parametrize(("count", "runs"), [(1, 1), (5, 2)])
def test_the_other_rewrites_are_made(ship, count, runs):
    ship(SineAsTanh)
    result = circlepass.optimize(sines(count))
    assert ops_of(result.data) == {"SIN": count, "TANH": count, "GELU": 1}
    assert_same_values(sines(count), result.data)
    check = result.report.verification
    assert (check.status, check.left_out) == ("verified", ["own"] * runs)
    assert "own was left out" in check.warnings[0]


def test_a_named_pass_and_strict_still_fail(ship, tmp_path):
    ship(SineAsTanh)
    (path := tmp_path / "in").write_bytes(sines(1))
    words = "run", path, "-o", tmp_path / "out"
    for more in (["--strict"], ["--also", "own"], ["--pass", "own"]):
        assert "by own" in refusal(*words, *more, status=1)
    assert not (tmp_path / "out").exists()
    said = invoke(*words).stdout
    assert "Warning: own was left out" in said
    assert said.splitlines()[-1].startswith("Verified")


class Regrouped(Rule):
    """The same values on the CPU. The accelerator takes the new form for an identity."""

    roots = ("REVERSE_V2",)
    stage = Stage.LOWER
    numbers = Numbers.EXACT

    def rewrite(self, op, node):
        halves = op.node("SPLIT", [1, node.inputs[0]], {"num_splits": 2}).outputs
        return op.CONCATENATION(*halves[::-1], axis=1)


def test_a_rewrite_that_the_targets_runtime_shows_wrong(ship, monkeypatch):
    def body(op, x):
        halves = op.node("SPLIT", [1, op.TANH(x)], {"num_splits": 2}).outputs
        return op.TANH(op.REVERSE_V2(op.SIN(x), [1])), op.CONCATENATION(halves[0], x, axis=1)

    driver = os.environ.get("CIRCLEPASS_TEST_VULKAN") or pytest.skip("no driver")
    monkeypatch.setenv("VK_ICD_FILENAMES", driver)
    # As if the table of the accelerator's faults had a gap.
    monkeypatch.setattr("circlepass.rewrite.admission.check_miscompiles", lambda *_: None)
    ship(Regrouped)
    data = build(body, tensor((1, 2, 8), DType.FLOAT32))
    skip = [each.name for each in registry.builtin_passes().values() if each.name != "own"]
    result = circlepass.optimize(data, target="gpu", skip=skip)
    assert result.data == data
    assert "in gpu the outputs differ" in result.report.verification.warnings[0]
    with pytest.raises(MismatchError, match="the first cause is rewrite 1, by own"):
        circlepass.optimize(data, ["own"], target="gpu")
