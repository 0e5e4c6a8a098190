import pytest

from circlepass.ir import Padding
from tests.passes.slice.blocks import NAME, shapes_of
from tests.support import SILENT, assert_fires, assert_stays, build, weights
from tests.support.resizing import outcomes_when_resized

IMAGE = (1, 64, 24, 16)


def conv(op, x, taps=3, padding=Padding.VALID, stride=1, dilation=1):
    options = {"stride_h": stride, "stride_w": 1, "dilation_h_factor": dilation}
    return op.CONV_2D(x, weights(16, taps, taps, 16) / 8, weights(16), padding=padding, **options)


def rows(op, x, start, count):
    return op.SLICE(x, [0, start, 0, 0], [1, count, *x.shape[2:]])


@pytest.mark.parametrize(
    ("options", "start", "read"),
    [
        ({}, 5, 4),
        ({"stride": 2, "dilation": 3}, 5, 9),
        ({"taps": 1, "stride": 2, "padding": Padding.SAME}, 30, 3),
        ({"padding": Padding.SAME}, 0, 3),
        ({"padding": Padding.SAME, "taps": 4}, 9, 5),
        ({"padding": Padding.SAME, "dilation": 2}, 62, 4),
    ],
)
def test_a_convolution_reads_only_the_rows_under_its_windows(options, start, read):
    data = build(lambda op, x: rows(op, conv(op, x, **options), start, 2), IMAGE)
    assert shapes_of(assert_fires(data, NAME), "CONV_2D", 0) == [(1, read, 24, 16)]


@pytest.mark.parametrize("start", [0, 20, 63])
@pytest.mark.parametrize("pool", ["AVERAGE_POOL_2D", "L2_POOL_2D"])
def test_an_average_counts_the_same_elements_at_an_edge(start, pool):
    def body(op, x):
        window = {"filter_height": 3, "filter_width": 3, "stride_h": 1, "stride_w": 1}
        return rows(op, op.call(pool, conv(op, x, 1), padding=Padding.SAME, **window), start, 1)

    [shape] = shapes_of(assert_fires(build(body, IMAGE), NAME), "CONV_2D")
    assert shape[1] <= 3


@pytest.mark.parametrize(("step", "lengths"), [(63, [7, 1]), (4, [5, 1])])
def test_one_step_of_a_causal_network_needs_only_its_past(step, lengths):
    def body(op, x):
        for dilation in (1, 3):
            padded = op.PAD(x, [[0, 0], [2 * dilation, 0], [1, 1], [0, 0]])
            x = op.ADD(x, conv(op, padded, dilation=dilation))
        return rows(op, x, step, 1)

    after = assert_fires(build(body, IMAGE), NAME)
    assert [shape[1] for shape in shapes_of(after, "CONV_2D")] == lengths


@pytest.mark.parametrize(("stride", "count"), [(2, 2), (1, 60)])
def test_padding_stays_where_it_would_shift_or_little_is_cut(stride, count):
    data = build(lambda op, x: rows(op, conv(op, x, 3, Padding.SAME, stride), 1, count), IMAGE)
    assert_stays(data, NAME, SILENT)


def test_a_crop_of_an_image_that_can_be_resized():
    data = build(lambda op, x: op.SLICE(conv(op, x, 1), [0, 8, 4, 0], [1, 6, 5, 16]), IMAGE)
    after = assert_fires(data, None)
    assert shapes_of(after, "CONV_2D") == [(1, 6, 5, 16)]
    assert outcomes_when_resized(data, after).keys() == {"right"}
