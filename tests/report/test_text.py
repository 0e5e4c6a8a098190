"""What `run` and `inspect` tell a newcomer."""

import re
import warnings

import numpy as np
import pytest

import circlepass
from circlepass.report.text import verdict
from circlepass.rewrite import MatchFailure
from circlepass.rewrite.outcome import NearMiss
from circlepass.verify.metrics.closeness import Movement
from circlepass.verify.verdict import Verification, together
from circlepass.wording import without_repeats
from tests.support import build, weights
from tests.support.command import invoke, valid

GELU = build(lambda op, x: op.GELU(op.MUL(x, 1)), (2, 8))


def report_on(data, *passes, **options):
    return circlepass.optimize(data, passes or None, verify=False, **options).report


def cells(text):
    """The rows of the tables, by their first cell."""
    rows = (re.split(r" {3,}", each.strip()) for each in text.splitlines())
    return {row[0]: row[1:] for row in rows}


def test_a_run_leads_with_what_runs_now():
    text = str(report_on(GELU, target="micro"))
    assert text.splitlines()[2].split() == ["runs", "on", "micro", "no", "yes"]
    assert text.index("size in bytes") < text.index("decompose_gelu")
    assert "No longer in the way on micro: 1 GELU." in text
    assert "estimated speed" not in text


@pytest.mark.parametrize("shape", [(32, 32, 8), (-1, -1, 8)])
def test_the_estimate_follows_the_work_at_fixed_or_dynamic_sizes(shape):
    report = report_on(build(lambda op, x: op.ADD(op.TANH(x), 0), shape))
    once = report_on(build(lambda op, x: op.ADD(op.TANH(x), 0), (32, 32, 8)))
    assert report.estimated_speedups == once.estimated_speedups
    assert 1.1 < report.estimated_speedups[0] < 2
    assert cells(str(report))["estimated speed"] == ["1.00x", f"{once.estimated_speedups[0]:.2f}x"]


def test_a_dynamic_model_that_is_flattened_gains_no_false_speed():
    def body(op, x):
        return op.FULLY_CONNECTED(op.MUL(op.RESHAPE(x, [-1, 64]), 1), weights(64, 64))

    [speedup] = report_on(build(body, (-1, -1, 64))).estimated_speedups
    assert 1 < speedup < 1.5


@pytest.mark.parametrize(
    ("passes", "options", "advice"),
    [
        (["remove_unnecessary_mul"], {}, "Only the passes that you named ran"),
        ([], {"skip": ["decompose_gelu"]}, "Leaving out `--skip decompose_gelu` may help"),
    ],
)
def test_an_obstacle_comes_with_the_option_that_removes_it(passes, options, advice):
    report = report_on(GELU, *passes, target="micro", **options)
    assert report.advice[0].startswith(advice)
    assert str(report).splitlines()[-1].startswith("micro cannot run the result. Not verified")


def test_a_reason_names_the_option_that_applies_the_pass():
    miss = NearMiss("fuse_gelu", 0, None, MatchFailure("it gains little: name the pass to get it"))
    assert miss.reason == "it gains little: add `--also fuse_gelu` to get it"


def test_the_last_line_tells_of_an_avoided_operator_and_of_floats_on_an_npu():
    data = build(lambda op, x: op.ADD(x, op.TANH(x)), (2, 8))
    assert "\nThe result still holds 1 ADD. " in str(report_on(data, "fuse_gelu", avoid=["ADD"]))
    assert "\nethos-u55 cannot run the result until it is quantized. " in str(
        report_on(data, target="ethos-u55")
    )


@pytest.mark.parametrize(
    ("movement", "words"),
    [
        (Movement(1, 0, steps=1), "by up to 1 quantization step."),
        (Movement(0.5, 0, unquantized=0.5), "by up to 0.5."),
        (Movement(2, 0, 2, 0.5), "by up to 2 quantization steps, or 0.5 where not quantized."),
    ],
)
def test_the_verdict_gives_each_movement_its_unit(movement, words):
    check = Verification("verified", "whole_model", "litert", ["plain"], trials=1)
    vars(check).update(max_abs_error=0, max_rel_error=0, tolerance=0)
    check.note_movement(movement)
    assert verdict(check).endswith(words)
    assert verdict(together([("a", check), ("b", check)])).endswith(words)


def test_a_bundle_says_each_thing_once():
    check = Verification("skipped", notes=["The same."])
    assert together([("a", check), ("b", check)]).notes == ["a, b: The same."]


def test_a_runtime_says_each_thing_once():
    nodes = "".join(f"Node number {n} (ADD) failed to prepare." for n in range(20))
    assert without_repeats(f"Scale 0.5 is bad. {nodes}") == (
        "Scale 0.5 is bad. Node number 0 (ADD) failed to prepare."
    )
    assert without_repeats("failed to delegate this node " * 20).count("failed") == 1
    assert without_repeats("a.cc:3 x != y (1 != 2)") == "a.cc:3 x != y (1 != 2)"


def test_inspect_has_a_row_for_each_target(tmp_path):
    (path := tmp_path / "in").write_bytes(GELU)
    rows = cells(invoke("inspect", path).stdout)
    assert rows["litert"] == ["yes", "yes"]
    assert rows["micro"] == ["no", "yes", "`run` removes: 1 GELU."]
    assert rows["ethos-u85"][:2] == ["no", "once quantized"]
    micro = valid(invoke("inspect", path, "--json").stdout, "inspect")["targets"]["micro"]
    assert (micro["runs"], micro["after_default_pipeline"]["runs"]) == ("no", "yes")


def test_no_warning_of_a_library_reaches_the_user(tmp_path, monkeypatch):
    def overflowing(*arguments):
        np.float32(1e30) * np.float32(1e30)
        return run_job(*arguments)

    run_job = circlepass.pipeline.run_job
    monkeypatch.setattr("circlepass.pipeline.run_job", overflowing)
    monkeypatch.setattr("circlepass.api.run_job", overflowing)
    (path := tmp_path / "in").write_bytes(GELU)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        invoke("run", path, "--check", status=1)
        report_on(GELU)
    assert not caught
