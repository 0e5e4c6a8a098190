"""After `resize_tensor_input` on a model of fixed shapes, the result is right or refuses."""

import pytest

import circlepass
from circlepass.formats import load, pack
from circlepass.ir import DType, Value
from circlepass.patterns import Pattern, ops
from circlepass.rewrite import Pass, Rule
from circlepass.rewrite.engine import Settings, rewrite
from circlepass.targets import find_target
from tests.support import (
    SHARED,
    assert_same_values,
    build,
    needs_shared,
    ops_of,
    run_passes,
    tensor,
    weights,
)
from tests.support.models import graph_of
from tests.support.random_graphs import random_model
from tests.support.resizing import outcomes_when_resized


def last_step(op, x):
    masks = {"begin_mask": 5, "end_mask": 5, "shrink_axis_mask": 2}
    last = op.STRIDED_SLICE(op.TANH(x), [0, -1, 0], [0, 0, 0], [1, 1, 1], **masks)
    return op.FULLY_CONNECTED(last, weights(3, 8), weights(3))


def mean_by_length(op, x):
    shape = op.SHAPE(x, out_type=DType.INT32)
    length = op.STRIDED_SLICE(shape, [1], [2], [1], shrink_axis_mask=1)
    return op.DIV(op.SUM(x, [1]), op.CAST(length, like=Value(DType.FLOAT32, ())))


def classifier(op, x):
    pooled = op.MEAN(x, [1, 2], keep_dims=True)
    scores = op.CONV_2D(pooled, weights(5, 1, 1, 8), weights(5), stride_h=1, stride_w=1)
    return op.SOFTMAX(op.SQUEEZE(scores, squeeze_dims=[1, 2]), beta=1)


CASES = {
    "the last step": (last_step, (1, 1, 8)),
    "a mean by the length": (mean_by_length, (1, 16, 8)),
    "a classifier": (classifier, (1, 4, 4, 8)),
    "a slice of everything": (lambda op, x: op.TANH(op.SLICE(x, [0, 0], [2, 4])), (2, 4)),
    "a reshape to the same shape": (lambda op, x: op.TANH(op.RESHAPE(x, [-1, 4])), (2, 4)),
    "a transpose of ones": (lambda op, x: op.TANH(op.TRANSPOSE(x, [1, 0, 2])), (1, 3, 4)),
}


@pytest.mark.parametrize("case", CASES)
def test_every_size_that_ran_gives_what_it_gave(case):
    data = build(*CASES[case])
    assert outcomes_when_resized(data, run_passes(data)[0]).keys() == {"right"}


@pytest.mark.parametrize(
    ("passes", "target"), [(["fold_shape", "fold_constants"], None), (None, "micro")]
)
def test_named_passes_and_micro_take_sizes_at_their_word(passes, target):
    data = build(mean_by_length, (1, 16, 8))
    assert outcomes_when_resized(data, run_passes(data, passes, target)[0])["wrong"]


def test_sizes_that_the_user_fixes_are_relied_on():
    data = build(mean_by_length, (1, -1, 8))
    after = circlepass.optimize(data, input_shapes={"x0": (1, 16, 8)}, verify=False).data
    assert not ops_of(after)["SHAPE"]


def test_a_size_that_the_model_itself_fixes_is_relied_on():
    data = build(lambda op, x: mean_by_length(op, op.ADD(x, weights(1, 16, 8))), (1, 16, 8))
    after = run_passes(data)[0]
    assert not ops_of(after)["SHAPE"]
    assert outcomes_when_resized(data, after).keys() == {"right"}


def test_the_file_keeps_its_fixed_shapes():
    after = circlepass.load(run_passes(build(classifier, (1, 4, 4, 8)))[0])
    assert all(value.static_shape is not None for value in after.main.values)


def test_a_constant_condition_still_picks_its_branch():
    def body(op, x):
        branches = {
            "then_subgraph": graph_of(lambda op, x: op.MUL(x, weights(4)), (2, 4)),
            "else_subgraph": graph_of(lambda op, x: op.ADD(x, weights(4)), (2, 4)),
        }
        return op.node("IF", [op.constant([True]), x], branches, like=[x]).output

    assert ops_of(run_passes(build(body, (2, 4)))[0]) == {"MUL": 1}


def test_indexing_everything_still_takes_only_that_of_a_larger_input():
    indices = [[[0, column] for column in range(4)]]
    data = build(
        lambda op, x: op.NEG(op.GATHER_ND(op.ADD(x, 0), indices)), tensor((1, 4), DType.INT32)
    )
    after = run_passes(data)[0]
    assert not ops_of(after)["GATHER_ND"]
    assert outcomes_when_resized(data, after).keys() == {"right"}


def test_a_users_pass_sees_the_declared_sizes():
    class MeanAsSum(Pattern):
        def pattern(self, x, axes):
            return ops.MEAN(x, axes)

        def replacement(self, op, x, axes):
            return op.DIV(op.SUM(x, axes), float(x.shape[axes.ints[0]]))

    data = build(lambda op, x: op.MEAN(op.TANH(x), [1]), (2, 5, 4))
    model = load(data)
    rewrite(model, [Pass.of(MeanAsSum)], Settings(find_target(None, "tflite")))
    after = pack(model).to_bytes()
    assert ops_of(after) == {"TANH": 1, "SUM": 1, "DIV": 1}
    assert_same_values(data, after)


def test_random_graphs():
    right = 0
    for seed in range(30):
        data, reference = random_model(seed)
        after, outcome = run_passes(data)
        if outcome.rewrites and data is reference:
            found = outcomes_when_resized(data, after)
            assert not found["wrong"], seed
            right += found["right"]
    assert right > 50


@needs_shared
@pytest.mark.parametrize("name", ["tf222_keras3_layers", "literttorch_bert_sdpa"])
def test_exported_models(name):
    data = (SHARED / f"models/exporters/{name}.tflite").read_bytes()
    found = outcomes_when_resized(data, run_passes(data)[0])
    assert found
    assert not found["wrong"]


def test_time_is_estimated_at_the_declared_sizes():
    class TanhFirst(Rule):
        roots = ("TANH",)
        saves_time = True

        def rewrite(self, op, node):
            resize = node.inputs[0].made_by("RESIZE_NEAREST_NEIGHBOR")
            return resize and op.clone(resize, [op.TANH(resize.inputs[0]), resize.inputs[1]])

    def fires(size, new_size):
        resized = lambda op, x: op.TANH(op.RESIZE_NEAREST_NEIGHBOR(x, [new_size] * 2))  # noqa: E731
        model, rule = load(build(resized, (1, size, size, 3))), Pass("", "", TanhFirst).as_default()
        return bool(rewrite(model, [rule], Settings(find_target("litert", "tflite"))).rewrites)

    assert fires(2, 4)
    assert not fires(200, 100)
