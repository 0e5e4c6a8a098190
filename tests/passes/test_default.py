"""The default pipeline, and what it makes of the sample models."""

import pytest

import circlepass
from circlepass.formats import load
from circlepass.passes.default import PIPELINE
from circlepass.report.placement import Placement
from circlepass.rewrite import Pass
from circlepass.rewrite.guards.partitions import count_off_target
from circlepass.rewrite.registry import builtin_passes, families, select
from circlepass.targets import named_target
from tests.support import SHARED, build, needs_shared, ops_of, run_passes
from tests.support.command import invoke
from tests.support.results import optimized, recorded, result_of
from tests.support.samples import SHAPE, gelu_chain


def test_it_lists_sound_passes_once_and_runs_them_in_its_order():
    assert len(set(PIPELINE)) == len(PIPELINE)
    assert not [n for n in PIPELINE if (p := builtin_passes()[n]).is_lossy or p.changes_interface]
    names = [each.name for each in select(None, named_target("litert")) if not each.decomposes]
    assert names == [name for name in PIPELINE if name in names]


def test_a_misspelt_line_is_an_error_with_a_suggestion(monkeypatch):
    monkeypatch.setattr("circlepass.passes.default.PIPELINE", ("fuse_gellu",))
    with pytest.raises(TypeError, match="did you mean fuse_gelu"):
        builtin_passes()


def test_a_pass_cannot_hide_another_of_its_name(monkeypatch):
    twins = families() | {"other": [Pass("fuse_gelu", "")]}
    monkeypatch.setattr("circlepass.rewrite.registry._families", lambda: twins)
    with pytest.raises(TypeError, match="two built-in passes are named fuse_gelu"):
        builtin_passes()


def test_also_adds_a_pass_to_it(tmp_path):
    data = build(lambda op, x: op.SOFTMAX(gelu_chain(op, x), beta=1.0), SHAPE)
    assert ops_of(circlepass.optimize(data).data) == {"GELU": 1, "SOFTMAX": 1}
    result = circlepass.optimize(data, also=["decompose_softmax"])
    assert {"GELU", "EXP"} <= ops_of(result.data).keys()
    (path := tmp_path / "model").write_bytes(data)
    invoke("run", path, "-o", path, "--also", "Decompose-Softmax")
    assert path.read_bytes() == result.data


def test_also_lends_no_other_pass_its_lossy_form():
    data = build(lambda op, x, y: op.DIV(x, op.SQRT(y)), SHAPE, SHAPE)
    assert not circlepass.optimize(data, also=["decompose_softmax"]).report.changed
    result = circlepass.optimize(data, also="transform_sqrt_div_to_rsqrt_mul", verify=False)
    assert "RSQRT" in ops_of(result.data)
    assert result.report.passes.count("transform_sqrt_div_to_rsqrt_mul") == 1


@pytest.mark.sweep
@pytest.mark.parametrize("case", recorded() if SHARED.is_dir() else [], ids=" ".join)
def test_results_are_as_recorded(case):
    """If this one is better, run tools/record_results.py."""
    outcome = optimized(case)
    if case.target != "default" and outcome.report.before.runs != "no":
        before, after = load(SHARED / "models" / case.path), load(outcome.data)
        assert outcome.report.after.runs != "no"
        assert off_target(after, case.target) <= off_target(before, case.target)
    assert result_of(case, outcome) == recorded()[case]


def off_target(model, name):
    target = named_target(name).adapted(model)
    return count_off_target(Placement.settled(model, target).model, target)


@needs_shared
def test_no_recorded_result_keeps_a_flex_operator_that_the_default_removes():
    for case, result in recorded().items():
        usual = recorded()[case._replace(target="default")].operators
        kept = [op for op in result.operators if op.startswith("Flex") and op not in usual]
        assert not kept, case


def test_a_lowering_that_would_leave_more_to_the_cpu_is_left_out():
    """At rank 4 the product needs three RESHAPEs on the CPU. The idle ADD still goes."""

    def body(op, x, y, z):
        return [op.ADD(op.TANH(z), 0), op.BATCH_MATMUL(x, y)]

    data = build(body, (2, 2, 2, 3, 4), (2, 2, 2, 4, 3), SHAPE)
    assert "RESHAPE" in ops_of(run_passes(data, target="gpu")[0])
    after = circlepass.optimize(data, target="gpu", verify=False).data
    assert ops_of(after) == {"BATCH_MATMUL": 1, "TANH": 1}
