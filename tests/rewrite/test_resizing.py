"""After `resize_tensor_input` on a model of fixed shapes, the result is right or refuses."""

from itertools import chain, permutations, product

import numpy as np
import pytest

import circlepass
from circlepass.formats import load, pack
from circlepass.ir import DType, Value
from circlepass.patterns import Pattern, ops
from circlepass.rewrite import Pass, Rule
from circlepass.rewrite.engine import Settings, rewrite
from circlepass.rewrite.size_checks import add_size_check, is_size_check
from circlepass.targets import find_target
from tests.support import (
    SHARED,
    assert_same_values,
    build,
    needs_shared,
    ops_of,
    run,
    run_passes,
    tensor,
    weights,
)
from tests.support.elsewhere import standings
from tests.support.models import graph_of
from tests.support.parity import random_inputs
from tests.support.random_graphs import random_model
from tests.support.resizing import other_shapes, outcomes_when_resized, with_fixed_sizes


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
            "then_subgraph": graph_of(lambda op, x: op.MUL(x, weights(4)), (1, 4)),
            "else_subgraph": graph_of(lambda op, x: op.ADD(x, weights(4)), (1, 4)),
        }
        return op.node("IF", [op.constant([True]), x], branches, like=[x]).output

    assert ops_of(run_passes(build(body, (1, 4)))[0]) == {"MUL": 1}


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


@pytest.mark.sweep
def test_random_graphs():
    right = 0
    for seed in range(20):
        data, reference = random_model(seed)
        after, outcome = run_passes(data, target="gpu" if seed % 2 else None)
        requantizes = any(each.requantizes for each in outcome.rewrites)
        if outcome.rewrites and data is reference and not requantizes:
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
        is_speculative = True

        def rewrite(self, op, node):
            resize = node.inputs[0].made_by("RESIZE_NEAREST_NEIGHBOR")
            return resize and op.clone(resize, [op.TANH(resize.inputs[0]), resize.inputs[1]])

    def fires(size, new_size):
        resized = lambda op, x: op.TANH(op.RESIZE_NEAREST_NEIGHBOR(x, [new_size] * 2))  # noqa: E731
        model, rule = load(build(resized, (1, size, size, 3))), Pass("", "", TanhFirst).as_default()
        return bool(rewrite(model, [rule], Settings(find_target("litert", "tflite"))).rewrites)

    assert fires(2, 4)
    assert not fires(200, 100)


def conv(op, x, channels, size=1, stride=1):
    kernel = weights(channels, size, size, x.shape[3])
    return op.CONV_2D(x, kernel, weights(channels), stride_h=stride, stride_w=stride)


def upsampled_beside_a_product(op, x):
    """Only height times width is enforced."""
    return conv(op, op.RESIZE_NEAREST_NEIGHBOR(x, [16, 32]), 8, 3), op.RESHAPE(x, [128, 32])


def cropped_at_odd_sizes(op, x):
    """The sum fits only where height and width are odd."""
    masks = {"begin_mask": 9, "end_mask": 9}
    large = op.DEPTH_TO_SPACE(conv(op, x, 16, 3, 2), block_size=2)
    y = op.ADD(x, op.STRIDED_SLICE(large, [0] * 4, [0, -1, -1, 0], [1] * 4, **masks))
    return op.STRIDED_SLICE(conv(op, y, 4), [0, 4, 4, 0], [0, -4, -4, 0], [1] * 4, **masks)


def scaled_features(op, x):
    return op.FULLY_CONNECTED(op.MUL(x, weights(6)), weights(2, 6), None)


def tokens_of_an_image(op, x):
    patches = op.TRANSPOSE(conv(op, x, 6), [0, 3, 1, 2])
    return op.TRANSPOSE(op.RESHAPE(patches, [1, 6, 8]), [0, 2, 1])


def layer_norm(op, x):
    centred = op.SUB(x, op.MEAN(x, [1], keep_dims=True))
    variance = op.MEAN(op.POW(centred, 2), [1], keep_dims=True)
    return op.MUL(op.DIV(centred, op.SQRT(op.ADD(variance, 1e-3))), weights(8))


def two_layers(op, x):
    return conv(op, conv(op, x, 64), 4)


def projected_late(op, x):
    return conv(op, op.RESIZE_BILINEAR(x, [16, 16]), 4)


def scaled_sum(op, x):
    return op.MUL(op.SUM(x, [1]), 1 / 16)


# The declared shape, and another at which the original runs.
TRAPS = {
    upsampled_beside_a_product: ((1, 8, 16, 32), (1, 16, 8, 32)),
    cropped_at_odd_sizes: ((1, 17, 17, 4), (1, 25, 25, 4)),
    scaled_features: ((1, 6), (6, 1)),
    tokens_of_an_image: ((1, 2, 4, 3), (2, 2, 2, 3)),
    layer_norm: ((2, 8), (2, 1)),
    two_layers: ((1, 8, 8, 4), (1, 8, 8, 8)),
    projected_late: ((1, 4, 4, 32), (1, 4, 4, 64)),
    scaled_sum: ((1, 16, 8), (1, 40, 8)),
}


def has_size_check(data):
    return any(map(is_size_check, load(data).nodes()))


def assert_right_or_refused(before, after, inputs):
    expected = run(before, inputs, xnnpack=False)
    if has_size_check(after):
        for xnnpack in (False, True):
            with pytest.raises(RuntimeError):
                run(after, inputs, xnnpack)
    else:
        for old, new in zip(expected, run(after, inputs, xnnpack=False), strict=True):
            np.testing.assert_allclose(new, old, atol=1e-5 * abs(old).max(), strict=True)


@pytest.mark.parametrize("target", [None, "gpu"])
@pytest.mark.parametrize("body", TRAPS)
def test_a_size_that_slips_through_is_right_or_refused(body, target):
    declared, other = TRAPS[body]
    data = build(body, declared)
    after = run_passes(data, target=target)[0]
    assert_same_values(data, after)
    assert_right_or_refused(data, after, [weights(*other)])
    assert run_passes(after, target=target)[0] == after


@needs_shared
@pytest.mark.parametrize(
    ("name", "target"),
    [("portrait-upsampling", None), ("odd-sizes-only", None), ("resized-sum-for-gpu", "gpu")],
)
def test_samples_that_gave_other_values(name, target):
    path = SHARED / f"models/regressions/{name}.tflite"
    data, inputs = path.read_bytes(), [*np.load(path.with_suffix(".npz")).values()]
    assert_right_or_refused(data, run_passes(data, target=target)[0], inputs)


@pytest.mark.parametrize("body", [layer_norm, projected_late])
def test_a_rewrite_that_holds_at_the_other_sizes_needs_no_check(body):
    after, outcome = run_passes(build(body, TRAPS[body][0]))
    assert {"fuse_layernorm", "move_layers_to_small_tensors"} & {
        each.pass_name for each in outcome.rewrites
    }
    assert not has_size_check(after)


def test_a_size_that_the_old_and_the_new_form_enforce_together_needs_no_check():
    data = build(lambda op, x: conv(op, op.MUL(x, weights(3)), 64, 3), (1, 8, 8, 3))
    after = run_passes(data)[0]
    assert [node.op for node in load(after).nodes()] == ["CONV_2D"]
    assert not outcomes_when_resized(data, after)["wrong"]


def test_a_clear_gain_pays_for_a_check_of_just_the_channels():
    data = build(two_layers, (1, 8, 8, 4))
    after = run_passes(data)[0]
    assert [node.op for node in load(after).nodes()] == ["SPLIT_V", "CONV_2D"]
    assert_same_values(data, after, [weights(2, 5, 9, 4)])


def test_a_small_gain_does_not():
    data = build(lambda op, x: conv(op, op.TANH(two_layers(op, x)), 512, 3), (1, 8, 8, 4))
    after, outcome = run_passes(data)
    assert ops_of(after)["CONV_2D"] == 3
    assert any("a caller can resize" in each.miss.reason for each in outcome.misses)


def test_the_gpu_gets_no_check_for_a_rewrite_that_holds_at_any_size():
    data = build(lambda op, x: op.RELU(conv(op, x, 4)), (1, 4, 4, 3))
    assert [node.op for node in load(run_passes(data, target="gpu")[0]).nodes()] == ["CONV_2D"]


def test_the_default_pipeline_keeps_the_checks_of_an_earlier_run():
    for_gpu = run_passes(build(scaled_sum, (1, 16, 8)), target="gpu")[0]
    with pytest.raises(RuntimeError):
        run(run_passes(for_gpu)[0], [weights(1, 40, 8)])


def test_a_check_does_not_become_an_output():
    def body(op, x):
        same = op.SUB(x, 0.0)
        return same, op.TANH(same)

    after = run_passes(with_fixed_sizes(build(body, (1, 4, 4)), [2]), target="gpu")[0]
    assert any(map(is_size_check, load(after).nodes()))
    with pytest.raises(RuntimeError):
        run(after, [weights(1, 4, 5)])


def test_an_input_that_only_gives_its_size_keeps_a_reader():
    data = build(scaled_by_the_width, (1, 6), (1, 4))
    after = run_passes(data, target="gpu")[0]
    assert_right_or_refused(data, after, [weights(1, 9), weights(1, 4)])


def without(data, *kinds, **options):
    result = circlepass.optimize(data, avoid=kinds, verify=False, **options)
    return result.data, " ".join(result.report.obstacles)


def checked_axes(data):
    return [node.inputs[2].ints[0] for node in load(data).nodes() if is_size_check(node)]


NEEDED = {
    "DEPTH_TO_SPACE": (lambda op, x: op.DEPTH_TO_SPACE(op.TANH(x), block_size=2), [1, 2, 3]),
    "REVERSE_V2": (lambda op, x: op.REVERSE_V2(op.TANH(x), [3]), [1, 2, 3]),
    "GATHER": (lambda op, x: op.GATHER(op.TANH(x), [2, 0], axis=2), [1, 2, 3]),
    "RESIZE_NEAREST_NEIGHBOR": (lambda op, x: op.RESIZE_NEAREST_NEIGHBOR(x, [6, 8]), [1, 2, 3]),
    "TILE": (lambda op, x: op.TILE(op.TANH(x), [1, 2, 1, 3]), []),
    "HARD_SWISH": (lambda op, x: op.HARD_SWISH(x), []),
}


@pytest.mark.parametrize("kind", NEEDED)
def test_an_unsupported_operator_goes_and_the_sizes_that_this_takes_are_checked(kind):
    body, axes = NEEDED[kind]
    data = build(body, (1, 3, 4, 8))
    after = without(data, kind)[0]
    assert not ops_of(after)[kind]
    assert checked_axes(after) == axes
    assert_same_values(data, after)
    assert not outcomes_when_resized(data, after)["wrong"]
    assert without(after, kind)[0] == after


def test_a_target_without_split_v_checks_all_axes_by_broadcasting():
    data = build(NEEDED["REVERSE_V2"][0], (1, 3, 4, 8))
    after, obstacles = without(data, "REVERSE_V2", target="onert")
    assert not obstacles
    assert_same_values(data, after)
    assert outcomes_when_resized(data, after).keys() == {"refused"}
    assert without(after, "REVERSE_V2", target="onert")[0] == after


def test_a_user_whose_target_cannot_check_sizes_is_told_to_fix_them():
    data, kinds = build(NEEDED["REVERSE_V2"][0], (1, 3, 4, 8)), ("REVERSE_V2", "SPLIT_V", "MAXIMUM")
    after, obstacles = without(data, *kinds)
    assert after == data
    assert "a caller can resize" in obstacles
    assert "--input-shape" in obstacles
    assert not without(data, *kinds, input_shapes={"x0": (1, 3, 4, 8)})[1]


def test_a_reason_that_holds_at_the_declared_sizes_is_given_as_it_is():
    def body(op, x):
        return op.RESIZE_NEAREST_NEIGHBOR(x, [6, 8], align_corners=True)

    after, obstacles = without(build(body, (1, 3, 4, 8)), "RESIZE_NEAREST_NEIGHBOR")
    assert "aligns corners" in obstacles
    assert not has_size_check(after)


def scaled_by_the_width(op, x, y):
    width = op.SLICE(op.SHAPE(x, out_type=DType.INT32), [1], [1])
    return op.MUL(y, op.CAST(width, like=tensor([1])))


def test_no_size_is_fixed_for_a_rewrite_that_leaves_nothing_to_check():
    data = build(scaled_by_the_width, (1, 6), (1, 4))
    after, obstacles = without(data, "SHAPE")
    assert ops_of(after) == ops_of(data)
    assert not has_size_check(after)
    assert "--input-shape" in obstacles


def test_a_check_keeps_its_last_reader():
    data = with_fixed_sizes(build(scaled_by_the_width, (1, 6), (1, 4)))
    with pytest.raises(RuntimeError):
        run(run_passes(data)[0], [weights(1, 9), weights(1, 4)])


def test_only_the_inputs_that_feed_the_operator_are_checked():
    data = build(lambda op, x, y: (op.REVERSE_V2(x, [1]), op.TANH(y)), (2, 3), (2, 3))
    model = load(without(data, "REVERSE_V2")[0])
    assert [any(map(is_size_check, value.users)) for value in model.main.inputs] == [True, False]


def checked(shape, dtype):
    def body(op, x):
        return op.TANH(x if dtype.is_float else op.CAST(x, like=tensor(shape)))

    model = load(build(body, tensor(shape, dtype)))
    add_size_check(model.main, model.main.inputs[0], range(len(shape)), is_all=True)
    return pack(model).to_bytes()


CHECKED = [
    *((shape, DType.FLOAT32) for shape in ((6,), (2, 6), (1, 2, 6), (2, 1, 4, 6))),
    ((1, 12), DType.INT32),
    ((1, 2, 6), DType.BOOL),
]


@pytest.mark.parametrize(("shape", "dtype"), [*CHECKED, ((1, 12), DType.INT64)])
def test_a_check_refuses_every_other_shape(shape, dtype):
    data = checked(shape, dtype)
    others = {*permutations(shape), *map(tuple, chain(*other_shapes([shape]))), (1,) * len(shape)}
    for other, xnnpack in product(others - {shape}, (False, True)):
        with pytest.raises(RuntimeError):
            run(data, [np.zeros(other, dtype.numpy)], xnnpack)


@pytest.mark.parametrize(
    ("runtime", "cases"), [("gpu", CHECKED), ("android tasks", [((1, 4, 6, 3), DType.FLOAT32)])]
)
def test_the_checks_run_on_the_gpu(runtime, cases):
    jobs = [(data := checked(*case), random_inputs(data)) for case in cases]
    for found in standings(runtime, jobs):
        assert not found.refusals
        assert found.error < 1e-5
