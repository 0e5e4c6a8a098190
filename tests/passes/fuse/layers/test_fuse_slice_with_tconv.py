from itertools import product

import pytest

from circlepass.ir import Padding
from tests.support import (
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    ops_of,
    run_passes,
    weights,
)
from tests.support.layers import RELU

PASS = "fuse_slice_with_tconv"


def model(begin, size, kernel=4, stride=2, padding=Padding.VALID, batch=1):
    side = 4 * stride if padding == Padding.SAME else 3 * stride + kernel

    def body(op, x):
        options = {"stride_h": stride, "stride_w": stride, "padding": padding} | RELU
        shape, filters = [batch, side, side, 5], weights(5, kernel, kernel, 2)
        return op.SLICE(op.TRANSPOSE_CONV(shape, filters, x, weights(5), **options), begin, size)

    return build(body, (batch, 4, 4, 2))


@pytest.mark.parametrize("passes", [PASS, None])
@pytest.mark.parametrize(
    "data",
    [
        model([0, 1, 1, 0], [1, 8, 8, 5]),
        model([0, 0, 0, 1], [-1, -1, -1, 3]),
        model([0, 0, 0, 2], [-1, -1, -1, -1], padding=Padding.SAME),
        model([0, 1, 1, 0], [1, -1, -1, 5], kernel=3, padding=Padding.SAME),
    ],
    ids=["same", "channels", "channels of same", "odd size"],
)
def test_a_window_that_a_padding_gives(data, passes):
    assert_fires(data, passes, {"TRANSPOSE_CONV": 1})


def test_slower_and_partial_forms_apply_only_on_request():
    moved, small = model([0, 0, 0, 0], [1, 7, 7, 5]), model([0, 1, 1, 0], [1, 6, 6, 5])
    assert_fires(moved, PASS, {"TRANSPOSE_CONV": 1})
    assert_fires(small, PASS, {"TRANSPOSE_CONV": 1, "STRIDED_SLICE": 1})
    assert_stays(moved, None, "no padding")
    assert_stays(small, None, "no padding")


def test_a_strided_slice_then_lets_a_batch_norm_into_the_layer():
    def body(op, x):
        options = {"stride_h": 2, "stride_w": 2, "padding": Padding.VALID}
        whole = op.TRANSPOSE_CONV([1, 10, 10, 5], weights(5, 4, 4, 2), x, weights(5), **options)
        cut = op.STRIDED_SLICE(whole, [0, 1, 1, 0], [0, 9, 9, 0], [1] * 4, begin_mask=9, end_mask=9)
        return op.ADD(op.MUL(cut, weights(5, seed=1)), weights(5, seed=2))

    assert_fires(build(body, (1, 4, 4, 2)), None, {"TRANSPOSE_CONV": 1})


def test_what_must_stay():
    assert_stays(model([1, 1, 1, 0], [1, 8, 8, 5], batch=2), PASS, "cuts the batch")
    assert_stays(model([0, 0, 0, 0], [1, 3, 3, 5]), PASS, "no padding")


@pytest.mark.parametrize("padding", Padding)
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (2, 2), (3, 2), (5, 2), (4, 3), (1, 2)])
def test_every_window_keeps_its_values(kernel, stride, padding):
    side = 4 * stride if padding == Padding.SAME else 3 * stride + kernel
    for first, cut in product(range(3), repeat=2):
        if first + cut < side:
            size = side - first - cut
            data = model([0, first, cut, 0], [1, size, size, 5], kernel, stride, padding)
            after, outcome = run_passes(data, PASS)
            assert bool(outcome.rewrites) != ("SLICE" in ops_of(after))
            assert_same_values(data, after)
