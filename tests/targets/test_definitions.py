"""A target is its file: nothing goes by its name, and its tables are checked."""

from dataclasses import replace

import pytest

import circlepass
from circlepass.ir import DType
from circlepass.pipeline import Job, run_job
from circlepass.targets import find_target, named_target, target_names
from circlepass.targets.cost_model import CostModel
from circlepass.targets.tables import Faults, Slowdowns, Types
from circlepass.targets.target import InputSizes, Target
from tests.passes.test_targets import MODELS, attention, rms_norm
from tests.rewrite.test_aliasing import in_place, moved_unit_axis, residual
from tests.rewrite.test_secondary_targets import PITFALLS, computed_weights, large_factors
from tests.support import build, run_passes, tensor, weights


def pooled_attention(op, x, mask):
    y = op.TANH(op.GATHER(attention(op, x), 0, axis=2))
    return y, op.CAST(mask, out_data_type=DType.FLOAT32)


PARTICULAR = [
    *(build(*model) for model in MODELS.values()),
    *(data for data, _ in PITFALLS.values()),
    *(build(rms_norm, (batch, 6, 8), format="circle") for batch in (1, -1)),
    build(pooled_attention, (1, 6, 8), tensor([6], DType.INT32)),
    build(computed_weights, (8, 4), (6, 4)),
    build(large_factors, (1, 4, 8)),
    build(lambda op, x: op.MUL(x, op.CAST(op.SHAPE(x), out_data_type=DType.FLOAT32)), (3, 2)),
    build(lambda op, x: (op.TANH(x), op.ABS(op.TANH(x))), (2, 4)),
    build(lambda op, x: op.ADD(op.RELU(x), op.MUL(op.MINIMUM(x, 0), weights(4))), (2, 4)),
    run_passes(build(rms_norm, (1, 6, 8)), "outline_composites")[0],
    residual(in_place, moved_unit_axis),
    residual(lambda op, x: in_place(op, op.TANH(op.RESHAPE(x, [2, 1, 4]))), moved_unit_axis),
]


def results(target):
    return [run_job(data, Job(target=target, verify=False))[0].to_bytes() for data in PARTICULAR]


def with_any_arena(target):
    return replace(target, cost=replace(target.cost, arena_growth=lambda *_: 0))


def renamed(target):
    others = {
        k: tuple(map(renamed, getattr(target, k))) for k in ("secondary_targets", "verified_in")
    }
    return replace(target, name="copy", **others)


@pytest.mark.parametrize("name", [*target_names(), None])
def test_a_copy_under_another_name_gives_the_same_bytes(name):
    target = find_target(name, "tflite")
    assert results(renamed(target)) == results(target)


@pytest.mark.parametrize(
    ("name", "without"),
    [
        ("litert", {"passes": ()}),
        ("litert", {"cost": CostModel()}),
        ("litert", {"miscompiles": Faults()}),
        ("onert", {"miscompiles": Faults()}),
        ("onert", {"limits": Faults()}),
        ("micro", {"input_sizes": InputSizes.RESIZABLE}),
        ("micro", {"verified_in": ()}),
        (None, {"secondary_targets": ()}),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else None,
)
def test_those_models_exercise_what_is_particular(name, without):
    target = with_any_arena(find_target(name, "tflite"))
    assert results(replace(target, **without)) != results(target)


def test_a_miscompile_of_the_checking_runtime_would_fail_a_model_for_another():
    data = residual(in_place, moved_unit_axis)
    with pytest.raises(circlepass.MismatchError):
        run_job(
            data,
            Job(target=replace(with_any_arena(named_target("micro")), verified_in=()), strict=True),
        )


@pytest.mark.parametrize(
    ("define", "meant"),
    [
        (lambda: Types("ADD TAHN: float32"), "TANH"),
        (lambda: Types("ADD: flaot32"), "float32"),
        (lambda: Faults("SOFTMX: rank>4 -> above rank 4"), "SOFTMAX"),
        (lambda: Faults("ADD: rank>4 brodcasts -> with a broadcast"), "broadcasts"),
        (lambda: Faults("*: int8|!out:rnak>4 -> above rank 4"), "rank"),
        (lambda: Faults("ADD: computd:1 -> on two tensors"), "computed"),
        (lambda: Faults().add(["CONV2D"], "in groups")(bool), "CONV_2D"),
        (lambda: Slowdowns("SOFTMAX: betta=2 -> 3"), "beta"),
        (lambda: Target("toy", missing=["GELLU"]), "GELU"),
    ],
)
def test_a_misspelt_word_is_an_error_with_a_suggestion(define, meant):
    with pytest.raises(TypeError, match=f"did you mean {meant}"):
        define()


@pytest.mark.parametrize(
    ("kind", "table", "error"),
    [
        (Types, "ADD MUL", "lacks ': '"),
        (Faults, "ADD: rank>4", "lacks ' -> '"),
        (Faults, "ADD: rank>=5 -> above rank 4", "compare by"),
        (Slowdowns, "SOFTMAX: beta=0.5 -> 2", "whole number"),
    ],
)
def test_a_malformed_line_is_an_error_on_loading(kind, table, error):
    with pytest.raises(TypeError, match=error):
        kind(table)


def test_a_table_may_be_indented_as_a_whole():
    assert Types("\n    ADD\n        MUL: int8\n    SUB: *\n").refused.keys() == {
        "ADD",
        "MUL",
        "SUB",
    }
