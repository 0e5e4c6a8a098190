import numpy as np
import pytest

from circlepass.ir import DType, Quantization
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, tensor, weights
from tests.support.layers import RELU, STRIDES, half, int8, plain, pool
from tests.support.resizing import with_fixed_sizes

PASS = "fuse_channel_order"
IMAGE = (2, 4, 5, 12)


def conv(op, x, store=plain, count=12, **options):
    kernel = store(op, weights(count, 3, 3, x.shape[3]))
    return op.CONV_2D(x, kernel, weights(count), **STRIDES, **options)


def dwconv(op, x, store=plain, times=1):
    kernel, bias = store(op, weights(1, 3, 3, 12 * times), 3), weights(12 * times)
    return op.DEPTHWISE_CONV_2D(x, kernel, bias, depth_multiplier=times, **STRIDES)


def shuffle(op, x, groups=3):
    split = op.RESHAPE(x, [-1, groups, x.shape[-1] // groups])
    return op.RESHAPE(op.TRANSPOSE(split, [0, 2, 1]), x.shape)


def pixels(op, x):
    batch, height, width, _ = x.shape
    moved = op.TRANSPOSE(op.RESHAPE(x, [batch, height, width, 3, 2, 2]), [0, 1, 4, 2, 5, 3])
    return op.RESHAPE(moved, [batch, 2 * height, 2 * width, 3])


@pytest.mark.parametrize("store", [plain, half, int8])
def test_a_channel_shuffle_goes_into_the_layers_on_either_side(store):
    def before(op, x):
        x = shuffle(op, x)
        padded = op.PAD(pool(op, op.TANH(x)), [[0, 0], [1, 0], [0, 1], [0, 0]])
        return conv(op, x, store, **RELU), conv(op, dwconv(op, padded, store), store, 8)

    def after(op, x):
        return shuffle(op, op.TANH(conv(op, x, store, **RELU)))

    for body in (before, after):
        assert "TRANSPOSE" not in ops_of(assert_fires(build(body, (-1, *IMAGE[1:])), PASS))


@pytest.mark.parametrize(
    "between",
    [
        lambda op, x: op.RESIZE_BILINEAR(x, [6, 7]),
        lambda op, x: op.MEAN(x, [1], keep_dims=True),
        lambda op, x: op.MUL(x, weights(5, 1)),
    ],
)
def test_the_order_passes_whatever_treats_each_channel_alike(between):
    data = build(lambda op, x: conv(op, between(op, shuffle(op, x))), (-1, *IMAGE[1:]))
    assert "TRANSPOSE" not in ops_of(assert_fires(data, PASS))


def test_integers_keep_their_codes():
    def body(op, x):
        kernel = int8(op, weights(12, 3, 3, 12))
        scheme = Quantization.of(0.1 * kernel.quantization.scale)
        bias = op.constant(np.arange(12) * 999, DType.INT32, scheme)
        return shuffle(op, op.CONV_2D(x, kernel, bias, like=tensor(IMAGE, x.dtype, 1), **STRIDES))

    data = with_fixed_sizes(build(body, tensor(IMAGE, DType.INT8, 0.1)))
    assert_fires(data, None, {"CONV_2D": 1})


def test_a_pixel_shuffle_moves_runs_of_channels():
    left = {"CONV_2D": 1, "RESHAPE": 2, "TRANSPOSE": 1}
    for batch, passes in ((-1, PASS), (2, None)):
        data = build(lambda op, x: pixels(op, conv(op, x)), (batch, *IMAGE[1:]))
        assert_fires(data, passes, left)


@pytest.mark.parametrize(
    "body",
    [
        lambda op, x: [y := conv(op, x), shuffle(op, y)],
        lambda op, x: [y := shuffle(op, x), conv(op, y)],
        lambda op, x: dwconv(op, shuffle(op, x)),
        lambda op, x: conv(op, op.MUL(shuffle(op, x), weights(12))),
        lambda op, x: conv(op, op.SOFTMAX(shuffle(op, x), beta=1.0)),
        lambda op, x: conv(op, dwconv(op, shuffle(op, x), times=2)),
        lambda op, x: conv(op, op.PAD(shuffle(op, x), [[0, 0]] * 3 + [[1, 0]])),
        lambda op, x: op.CONV_2D(shuffle(op, x), weights(4, 1, 1, 6), weights(4), **STRIDES),
        lambda op, x: shuffle(op, op.CONV_2D(x, weights(6, 1, 1, 6), weights(6), **STRIDES)),
        lambda op, x: op.TRANSPOSE(conv(op, x), [0, 3, 1, 2]),
    ],
)
def test_what_must_stay(body):
    assert_stays(build(body, IMAGE), PASS, SILENT)
