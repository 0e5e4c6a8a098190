import numpy as np
import pytest

from circlepass.formats import load
from circlepass.quantizer.layers import find_layers
from circlepass.quantizer.rounding import Grid, Rounder
from tests.support import build, run, weights

MATRIX = weights(1, 24, 320)


def correlated(count, seed):
    common = weights(1, count, 40, seed=seed) @ weights(40, 320)
    return common + weights(1, count, 320, seed=seed) + 3


def error(rounded, grid):
    """On other inputs than those that the rounding saw."""
    steps = rounded.scales.repeat(grid.block, 2) if grid.block else rounded.scales
    gaps = correlated(500, 1)[0] @ (rounded.values * steps - MATRIX)[0].T
    return np.square(gaps + (0 if rounded.correction is None else rounded.correction)).sum(1).mean()


@pytest.mark.parametrize("grid", [Grid(8), Grid(8, has_one_scale=True), Grid(4), Grid(4, 32)])
def test_weights_make_up_for_each_other(grid):
    plain = Rounder(MATRIX).rounded(grid)
    careful = Rounder(MATRIX, correlated(4000, 0), True).rounded(grid)
    assert error(careful, grid) < error(plain, grid) / 4
    assert grid.limits[0] <= careful.values.min() <= careful.values.max() <= grid.limits[1]


def test_the_bias_takes_up_the_mean_error():
    patches = weights(1, 2000, 320) + 10
    rounded = Rounder(MATRIX, patches, corrects_bias=True).rounded(Grid(4))
    drift = (patches[0] @ (rounded.values * rounded.scales - MATRIX)[0].T).mean(0)
    assert np.abs(drift).mean() > 1
    assert np.abs(drift + rounded.correction).max() < 0.01


def test_an_input_that_the_samples_left_at_zero_keeps_its_weights():
    patches = correlated(1000, 0)
    patches[..., 7] = 0
    rounded = Rounder(MATRIX, patches).rounded(Grid(8))
    assert np.abs(rounded.values - MATRIX / rounded.scales)[..., 7].max() <= 0.501


def test_the_scales_of_blocks_are_exact_in_float16_and_in_bfloat16():
    scales = Rounder(MATRIX * np.float32(1e-4)).rounded(Grid(4, 32)).scales
    assert (scales > 0).all() and (scales.astype(np.float16) == scales).all()
    assert not (scales.view(np.uint32) & 0xFFFF).any()


@pytest.mark.parametrize("grid", [Grid(8), Grid(4, 32)])
def test_weights_and_inputs_of_zeros_get_a_usable_scale(grid):
    rounded = Rounder(0 * MATRIX, np.zeros((1, 9, 320), np.float32), True).rounded(grid)
    assert (rounded.scales > 0).all() and not rounded.values.any()


@pytest.mark.parametrize(
    ("kind", "kernel", "options"),
    [
        ("CONV_2D", (6, 3, 2, 4), {"stride_h": 2}),
        ("CONV_2D", (6, 3, 3, 2), {"padding": 1, "dilation_w_factor": 2}),
        ("DEPTHWISE_CONV_2D", (1, 3, 3, 8), {"stride_w": 2, "depth_multiplier": 2}),
    ],
)
def test_patches_times_the_matrix_are_the_convolution(kind, kernel, options):
    options = {"stride_h": 1, "stride_w": 1} | options
    bias = np.zeros(kernel[0 if kind == "CONV_2D" else 3], np.float32)
    data = build(lambda op, x: op.call(kind, x, weights(*kernel), bias, **options), (2, 8, 7, 4))
    [layer], x = find_layers(load(data).graphs), weights(2, 8, 7, 4)
    sums = layer.patches(layer.node, x, 1000, None) @ layer.matrix().swapaxes(1, 2)
    [expected] = run(data, [x])
    np.testing.assert_allclose(sums.swapaxes(0, 1).reshape(expected.shape), expected, atol=1e-4)
    assert (layer.stored(layer.matrix()) == weights(*kernel)).all()
