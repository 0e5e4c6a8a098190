import itertools

import pytest

from circlepass.ir import DType, Padding
from circlepass.ops import Window
from tests.passes.fuse.layers.integers import TYPES, layer, ranged
from tests.support import SILENT, assert_fires, assert_stays, build, weights
from tests.support.layers import RELU, C, conv, int8

NAME = "fuse_pad_with_conv"
VALID = {"padding": Padding.VALID}


def padded(op, x, rows=(1, 1), columns=(1, 1), **options):
    return layer(op, op.PAD(x, [(0, 0), rows, columns, (0, 0)]), **VALID | options)


@pytest.mark.parametrize("dtype", TYPES.values(), ids=TYPES)
@pytest.mark.parametrize("kind", ["CONV_2D", "DEPTHWISE_CONV_2D"])
def test_at_any_size(dtype, kind):
    def body(op, x):
        return padded(op, x, (0, 1), (2, 2), kind=kind, taps=(2, 3), dilation_w_factor=2, **RELU)

    assert_fires(build(body, ranged((-1, -1, -1, C), dtype)), None, {kind: 1})


def test_dynamic_range_weights():
    def body(op, x):
        return conv(op, op.PAD(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), int8, **VALID)

    assert_fires(build(body, (2, 5, 5, C)), None, {"CONV_2D": 1}, inputs=[weights(2, 5, 5, C) + 3])


def test_a_stride_needs_a_size_that_stays():
    data = build(lambda op, x: padded(op, x, (0, 1), stride_h=2), (1, 8, 8, C))
    assert_stays(data, None, "a caller can resize")
    assert_fires(data, None, {"CONV_2D": 1}, target="micro")


def test_a_sequence_with_another_reader():
    def body(op, x):
        wide = op.PAD(x, [(0, 0), (1, 1), (0, 0)])
        return [layer(op, op.EXPAND_DIMS(wide, 1), taps=(1, 3), **VALID), wide]

    data = build(body, ranged((1, 9, C), DType.INT8))
    assert_fires(data, NAME, {"PAD": 1, "RESHAPE": 1, "CONV_2D": 1})


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"rows": (2, 0)}, "other zeros"),
        ({"rows": (1, 2)}, "other zeros"),
        ({"stride_h": 2}, "other zeros"),
        ({"padding": Padding.SAME}, SILENT),
    ],
    ids=["causal", "a row more", "as in PyTorch", "padded twice"],
)
def test_near_misses(options, reason):
    assert_stays(build(lambda op, x: padded(op, x, **options), (1, 8, 8, C)), NAME, reason)


def test_same_padding_is_told_by_where_the_windows_lie():
    sizes = itertools.product(range(1, 5), range(1, 4), range(1, 8), range(4), range(4))
    for taps, stride, size, before, after in sizes:
        count = -(-size // stride)
        first = -(max(0, (count - 1) * stride + taps - size) // 2)
        starts = [*range(-before, size + after - taps + 1, stride)]
        is_same = starts == [first + n * stride for n in range(count)]
        assert Window(taps, stride, 1, (before, after)).is_same(size) == is_same
