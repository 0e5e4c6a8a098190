"""Weights that take differences of air pressures keep their digits, whichever rule meets them."""

import numpy as np
import pytest

from circlepass.formats import load
from tests.passes.reparameterize.parts import SAME, VALID, bilinear, conv, fc, nearest, pool
from tests.support import assert_fires, assert_stays, build, run, run_passes, weights
from tests.support.layers import half, plain, unpacked_int8

DIFFERENCES = "take differences"
STRIDES = {"stride_h": 1, "stride_w": 1}
SOBEL = np.outer([1, 2, 1], [-1, 0, 1])
LAPLACE = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
TAPS = {
    "first": [-1, 1],
    "second": [1, -2, 1],
    "central": [-0.5, 0, 0.5],
    "tenths": [-0.1, 0.1],
    "five points": [-1 / 12, 16 / 12, -30 / 12, 16 / 12, -1 / 12],
    "beside another channel": [-1, 1, 0.37],
}


def pressures(shape):
    return (101325 + 0.3 * weights(*shape)).astype(np.float32)


def banded(taps, outputs=16):
    matrix = np.zeros((outputs, outputs + len(taps) - 1), np.float32)
    for row in range(outputs):
        matrix[row, row : row + len(taps)] = taps
    return matrix


def dense(op, x, matrix, store=plain):
    return op.FULLY_CONNECTED(x, store(op, np.float32(matrix)), None, keep_num_dims=True)


def filtered(op, x, kernel, padding=VALID):
    """Each channel by the same kernel."""
    kernel = np.float32(kernel)[None, :, :, None].repeat(x.shape[-1], 3)
    options = {"depth_multiplier": 1, "padding": padding, **STRIDES}
    return op.DEPTHWISE_CONV_2D(x, kernel, np.zeros(x.shape[-1]), **options)


def pointwise(op, x, matrix):
    return op.CONV_2D(x, np.float32(matrix)[:, None, None], np.zeros(len(matrix)), **STRIDES)


def assert_keeps_digits(data, name):
    assert_stays(data, name, DIFFERENCES)
    inputs = [pressures(each.shape) for each in load(data).main.inputs]
    after = run_passes(data)[0]
    for xnnpack in (False, True):
        np.testing.assert_allclose(run(after, inputs, xnnpack), run(data, inputs, xnnpack), 1e-5)


def mean_of(matrix, store=plain):
    return build(lambda op, x: op.MEAN(dense(op, x, matrix, store), [1]), (1, 256, matrix.shape[1]))


def test_the_mean_of_differences_is_exact():
    x = pressures((1, 256, 17))
    [found] = run(run_passes(mean_of(banded([-1, 1])))[0], [x])
    np.testing.assert_allclose(found, np.diff(x.astype(np.float64)).mean(1), rtol=1e-6)


@pytest.mark.parametrize("name", TAPS)
def test_spellings_of_a_difference(name):
    assert_keeps_digits(mean_of(banded(TAPS[name])), "move_layers_to_small_tensors")


@pytest.mark.parametrize("store", [half, unpacked_int8])
@pytest.mark.parametrize("name", ["first", "tenths"])
def test_packed_differences(name, store):
    assert_keeps_digits(mean_of(banded(TAPS[name]), store), "move_layers_to_small_tensors")


def centred(matrix):
    return matrix - matrix.mean(-1, keepdims=True)


@pytest.mark.parametrize(
    "row", [centred(weights(32)), [-1, 1, *[0] * 30], [-1, 1, *weights(30) / 100]]
)
def test_one_difference_among_ordinary_rows(row):
    matrix = weights(64, 32)
    matrix[40] = row
    assert_keeps_digits(mean_of(matrix), "move_layers_to_small_tensors")


def test_rows_of_mean_zero_in_float16():
    assert_keeps_digits(mean_of(centred(weights(16, 32)), half), "move_layers_to_small_tensors")


@pytest.mark.parametrize("store", [plain, half, unpacked_int8])
@pytest.mark.parametrize("shape", [(16, 3), (512, 9), (1024, 256)])
def test_random_weights_still_move(shape, store):
    outcome = run_passes(mean_of(weights(*shape), store), "move_layers_to_small_tensors")[1]
    assert outcome.rewrites


def with_one_sobel_channel(op, x):
    kernel = weights(4, 3, 3, 4)
    kernel[..., 0] = SOBEL / 6
    return op.MUL(op.CONV_2D(x, kernel, np.zeros(4), padding=VALID, **STRIDES), 0.3)


def few_queries(op, tokens, shares):
    values = op.RESHAPE(dense(op, tokens, banded([-1, 1], 64)), (1, 1, 256, 64))
    return op.BATCH_MATMUL(op.SOFTMAX(shares, beta=1.0), values)


def over_concatenation(op, small, large):
    joint = op.CONCATENATION(nearest(op, small, 32), large, axis=3)
    return pointwise(op, joint, np.hstack([np.eye(16, 64), -np.eye(16)]))


def of_upsampled(op, x):
    kernel = np.float32(np.eye(32)[:, None, None] * SOBEL[:, :, None])
    return op.CONV_2D(nearest(op, x, 32), kernel, np.zeros(32), padding=SAME, **STRIDES)


def leaky_difference(op, x):
    left, right = (filtered(op, x, [taps]) for taps in ([-1, 0], [0, 1]))
    return op.ADD_N(left, right, filtered(op, x, [[0, 1e-4]]))


IMAGE, ROWS, D = (1, 16, 16, 4), (1, 64, 17), banded([-1, 1])
WIDE = np.pad([[-1, 0, 1]], [(3, 3), (2, 2)]) + np.pad([[1, -1]], [(0, 6), (0, 5)])
RULES = {
    "merge_consecutive_layers": [
        (
            lambda op, x: conv(op, filtered(op, x, [[-1, 1]]), 8, (1, 3), padding=VALID),
            (1, 1, 512, 1),
        ),
        (lambda op, x: conv(op, filtered(op, x, LAPLACE), 1), IMAGE),
        (lambda op, x: dense(op, dense(op, x, np.eye(17)[::-1]), D[:4] * 0.3 + D[4:8]), ROWS),
    ],
    "merge_parallel_layers": [
        (lambda op, x: op.ADD(filtered(op, x, SOBEL, SAME), conv(op, x, 4, (3, 3))), IMAGE),
        (leaky_difference, IMAGE),
    ],
    "fuse_horizontal_fc_layers": [(lambda op, x: op.ADD(dense(op, x, D), fc(op, x, 16)), ROWS)],
    "move_layers_to_small_tensors": [
        (lambda op, x: pool(op, pointwise(op, x, D), 4, 4), (1, 16, 16, 17)),
        (lambda op, x: bilinear(op, pointwise(op, x, D), 5), (1, 16, 16, 17)),
        (lambda op, x: op.SUM(dense(op, x, D), [1]), ROWS),
    ],
    "order_matrix_products": [
        (
            lambda op, x: fc(op, op.BATCH_MATMUL(banded([-1, 1], 63)[None], x), 2, bias=0),
            (1, 64, 64),
        ),
    ],
    "reorder_attention_projections": [(few_queries, (1, 256, 65), (1, 1, 1, 256))],
    "split_layers_over_concatenation": [(over_concatenation, (1, 4, 4, 64), (1, 32, 32, 16))],
    "convolve_before_upsampling": [(of_upsampled, (1, 16, 16, 32))],
    "decompose_large_depthwise": [(lambda op, x: filtered(op, x, WIDE, SAME), IMAGE)],
    "fuse_mul_with_fullyconnected": [(lambda op, x: op.MUL(dense(op, x, D), 0.01), ROWS)],
    "fuse_add_with_fully_connected": [(lambda op, x: op.ADD(dense(op, x, D), 0.1), ROWS)],
    "fuse_mul_to_fullyconnected_weights": [(lambda op, x: dense(op, op.MUL(x, 0.01), D), ROWS)],
    "fuse_mul_with_dwconv": [(lambda op, x: op.DIV(filtered(op, x, LAPLACE), 9), IMAGE)],
    "fuse_mul_with_conv": [(with_one_sobel_channel, IMAGE)],
}


@pytest.mark.parametrize(("name", "case"), [(n, case) for n in RULES for case in RULES[n]])
def test_no_rule_regroups_a_difference(name, case):
    assert_keeps_digits(build(*case), name)


@pytest.mark.parametrize(
    ("name", "body", "shape"),
    [
        ("fuse_mul_with_fullyconnected", lambda op, x: op.MUL(dense(op, x, D), -0.25), ROWS),
        ("fuse_activation_function", lambda op, x: op.RELU(dense(op, x, D)), ROWS),
        (
            "compute_only_what_is_read",
            lambda op, x: op.SLICE(dense(op, x, D), [0, 0, 2], [1, 64, 3]),
            ROWS,
        ),
        (
            "move_layers_to_small_tensors",
            lambda op, x: pointwise(op, nearest(op, x), D),
            (1, 4, 4, 17),
        ),
        (
            "fuse_horizontal_fc_layers",
            lambda op, x: op.SUB(dense(op, x, D > 0), dense(op, x, D < 0)),
            ROWS,
        ),
    ],
)
def test_what_keeps_each_sum_is_still_done(name, body, shape):
    assert_fires(build(body, shape), name, inputs=[pressures(shape)], tolerance=0)


def test_a_difference_of_two_inputs_stays_out_of_merged_branches():
    def body(op, x, y):
        return op.ADD(op.SUB(x, y), pointwise(op, x, weights(4, 4) / 1e5))

    assert_stays(build(body, IMAGE, IMAGE), "merge_parallel_layers", "would lose digits")


def test_two_means_over_a_large_image_keep_their_digits():
    shape = (1, 128, 128, 2)
    data, x = build(lambda op, x: op.MEAN(op.MEAN(x, [1]), [1]), shape), pressures(shape)
    assert_stays(data, "fuse_mean_with_mean", "one long sum")
    [found] = run(run_passes(data)[0], [x])
    np.testing.assert_allclose(found, x.astype(np.float64).mean((1, 2)), rtol=1e-6)
