"""What an NPU refuses or runs slowly, in forms that Vela takes."""

import numpy as np
import pytest

import circlepass
from circlepass.formats import load
from circlepass.ir import DType, Quantization, Value
from tests.support.models import build, tensor
from tests.support.npu import (
    IMAGE,
    coded,
    codes,
    conv,
    deconv,
    depthwise,
    filters,
    in_vela,
    mean,
    pool,
    resize,
    stepped,
)
from tests.support.parity import (
    SILENT,
    assert_fires,
    assert_stays,
    random_inputs,
    run,
    run_passes,
)

NEAREST = "RESIZE_NEAREST_NEIGHBOR"
BATCHES = (-1, 6, 6, 8)
WIDE = codes(IMAGE, DType.INT16)


def after_a_pad(op, x):
    line = op.EXPAND_DIMS(op.PAD(x, [[0, 0], [3, 0], [0, 0]]), 1)
    return conv(op, line, (1, 5), stride=(1, 4), padding=1, fused_activation_function=1)


def gather(places, axis):
    return lambda op, x: op.GATHER(x, places, axis=axis)


def product(kernel, **options):
    return lambda op, x: op.BATCH_MATMUL(x, kernel.detached(), **options)


REFUSED = {
    "decompose_long_strides": [
        (lambda op, x: conv(op, x, (5, 7), stride=(4, 5)), IMAGE),
        (lambda op, x: conv(op, x, (5, 5), stride=4), BATCHES),
        (lambda op, x: conv(op, x, (5, 5), stride=4), WIDE),
        (lambda op, x: conv(op, x, stride=4, padding=1, dilation_h_factor=2), IMAGE),
        (lambda op, x: depthwise(op, x, (5, 5), stride=4), IMAGE),
        (lambda op, x: depthwise(op, x, (12, 12), stride=12, padding=1), IMAGE),
        (pool("AVERAGE", 7, stride=5), IMAGE),
        (pool("MAX", 6, stride=4), IMAGE),
    ],
    "decompose_integer_transpose_conv": [
        (lambda op, x: deconv(op, x, (4, 5), stride=3, fused_activation_function=3), (2, 4, 3, 4)),
        (lambda op, x: deconv(op, x, (8, 8), stride=4, padding=1), (1, 3, 3, 4)),
        (lambda op, x: deconv(op, x, (1, 8), stride=(1, 4)), codes((1, 1, 9, 4), DType.INT16)),
    ],
    "regroup_mean_axes": [
        *((mean(axes), IMAGE) for axes in ([-1], [1, 3])),
        (mean([3]), BATCHES),
        (mean([1, 2], keep_dims=False), (2, 5, 5, 8)),
        (mean([2]), (1, 3, 4200)),
    ],
    "decompose_fixed_picks": [
        (stepped([1, 1, -2, 3]), IMAGE),
        (stepped([1, 1, 1, 2]), BATCHES),
        (lambda op, x: op.REVERSE_V2(x, [3]), (1, 4, 4, 3)),
        (gather([0, 4, 1, 5, 2, 6, 3, 7], 3), IMAGE),
        (gather([[7, 0, 2], [4, 4, 5]], -2), WIDE),
        (gather(0, 1), (1, 5, 8)),
        (resize(NEAREST, (36, 6), half_pixel_centers=True), IMAGE),
        (resize(NEAREST, (18, 18)), IMAGE),
    ],
    "decompose_depth_to_space": [
        (lambda op, x: op.DEPTH_TO_SPACE(x, block_size=2), BATCHES),
        (lambda op, x: op.SPACE_TO_DEPTH(x, block_size=3), IMAGE),
    ],
    "move_refused_axes": [
        (lambda op, x: op.ARG_MAX(x, 1, output_type=DType.INT32), IMAGE),
        (resize("RESIZE_BILINEAR", (8, 8)), (2, 4, 4, 4)),
    ],
    "replace_const_batch_matmul_with_fc": [(product(filters(8, 5)), WIDE)],
}

SLOW = [
    (lambda op, x: conv(op, x, (8, 8), 32, stride=8, padding=1), (1, 35, 35, 3)),
    (lambda op, x: conv(op, x, (1, 10), 32, stride=(1, 5), padding=1), (1, 1, 200, 1)),
    (product(filters(32, 16)), (2, 20, 32)),
    (product(filters(1, 16, 32), adj_x=True, adj_y=True), (2, 32, 20)),
]

TEMPTING = [
    (lambda op, x: conv(op, x, depth=16, stride=2), (1, 48, 48, 1)),
    (lambda op, x: conv(op, x, (7, 7), 32, stride=2), (1, 48, 48, 3)),
    (lambda op, x: deconv(op, x, (4, 4), 32, stride=2), (1, 16, 16, 32)),
    (lambda op, x: deconv(op, x, (2, 2), 16, stride=2), (1, 16, 16, 32)),
    (lambda op, x: op.MIRROR_PAD(x, [[0, 0], [1, 1], [1, 1], [0, 0]]), IMAGE),
]
"""Other forms of these are on offer, but may be slower."""


def rewritten(data, name, target="ethos-u55"):
    """By the default pipeline, with the pass `name`, and to within one code."""
    after, outcome = run_passes(data, None, target)
    assert name in {each.pass_name for each in outcome.rewrites}
    assert run_passes(after, None, target)[0] == after, "a second run changes the model"
    most, inputs = any(each.requantizes for each in outcome.rewrites), random_inputs(data)
    for old, new in zip(run(data, inputs, False), run(after, inputs, False), strict=True):
        assert old.shape == new.shape and len(np.unique(old)) > 1
        assert np.abs(old.astype(int) - new).max() <= most
    return after


@pytest.mark.parametrize(("name", "form"), [(n, f) for n, each in REFUSED.items() for f in each])
def test_what_the_u55_refuses_comes_onto_it(name, form):
    assert in_vela(rewritten(coded(*form), name))[0] == []


def test_a_pad_before_a_long_stride_no_longer_stops_vela():
    assert in_vela(rewritten(coded(after_a_pad, (1, 40, 4)), "decompose_long_strides"))[0] == []


def test_the_rows_of_a_large_softmax_become_a_batch():
    """Vela takes the result, but too slowly for a test."""
    data = coded(lambda op, x: op.SOFTMAX(x, beta=1.0), (1, 260, 260, 2))
    softmax = load(rewritten(data, "move_refused_axes")).main.nodes[1]
    assert softmax.output.shape == (260, 1, 260, 2)


@pytest.mark.parametrize(("side", "options"), [(48, {}), (33, {"align_corners": True})])
def test_a_long_stretch_takes_two_steps(side, options):
    data = coded(resize("RESIZE_BILINEAR", (side, side), **options), (1, 3, 3, 8))
    assert in_vela(assert_fires(data, None, {"RESIZE_BILINEAR": 2}, target="ethos-u55"))[0] == []


def test_the_u85_gathers_along_the_first_axis():
    data = coded(lambda op, x, i: op.GATHER(x, i, axis=1), (3, 10, 8), tensor((2, 4), DType.INT32))
    assert in_vela(rewritten(data, "move_refused_axes", "ethos-u85"), "ethos-u85")[0] == []


@pytest.mark.parametrize("form", SLOW)
def test_a_slow_form_gives_way(form):
    data = coded(*form)
    assert in_vela(assert_fires(data, None, target="ethos-u55"))[1] < in_vela(data)[1] / 2


@pytest.mark.parametrize("target", ["ethos-u55", "ethos-u65", "ethos-u85"])
def test_no_form_is_chosen_that_vela_finds_slower(target):
    for form in SLOW + TEMPTING:
        after, outcome = run_passes(data := coded(*form), None, target)
        assert not outcome.rewrites or in_vela(after, target)[1] <= in_vela(data, target)[1]


LOPSIDED = Value.constant(np.ones((8, 5), np.int8), quantization=Quantization.of(0.01, 3))


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ((product(LOPSIDED), WIDE), "not symmetric"),
        ((product(filters(12, 8, 5)), WIDE), SILENT),
        ((resize(NEAREST, (24, 24), align_corners=True), IMAGE), "aligns corners"),
        ((resize("RESIZE_BILINEAR", (48, 48), half_pixel_centers=True), (1, 3, 3, 8)), "no common"),
        ((resize(NEAREST, (1, 82)), (1, 1, 2, 8)), "round this ratio differently"),
        ((lambda op, x: op.REVERSE_V2(x, [1]), (1, 100, 8)), "too many slices"),
        ((gather([0, 12], 1), IMAGE), "out of range"),
        ((mean([3]), (1, -1, 4, 8)), "the shape is dynamic"),
        ((lambda op, x: conv(op, x, stride=4), (1, -1, 12, 8)), "the image is dynamic"),
    ],
)
def test_near_misses(form, reason):
    assert_stays(coded(*form), None, reason, target="ethos-u55")


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((1, 8, 72, 72), [2, 3]), ((1, 40, 40, 4), [1, 2, 3])],
)
def test_the_mean_of_a_large_image_keeps_its_integers(shape, axes):
    """The input's zero point falls half way between two steps of the mean."""
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    x, like = tensor(shape, DType.INT8, 0.05, -3), tensor(kept, DType.INT8, 0.02, 5)
    data = build(lambda op, x: op.MEAN(x, axes, keep_dims=True, like=like), x)
    result = circlepass.optimize(data, target="ethos-u55", strict=True)
    assert in_vela(result.data)[0] == []
    for low in range(-40, 0, 5):
        inputs = [np.random.default_rng(0).integers(low, 30, shape, np.int8)]
        assert np.array_equal(*(run(each, inputs, xnnpack=False) for each in (data, result.data)))
