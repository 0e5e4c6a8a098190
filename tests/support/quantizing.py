"""Float models and samples for the quantizer, and an SNR that owes nothing to its own."""

import numpy as np

from circlepass.formats import load
from circlepass.ir import DType
from tests.support.models import build, tensor, weights
from tests.support.parity import run

RELU = {"fused_activation_function": 1}


def dense(op, x, units, seed=0, **options):
    depth = x.shape[-1]
    kernel = weights(units, depth, seed=seed) / np.float32(np.sqrt(depth))
    bias = weights(units, seed=seed) / 4
    return op.FULLY_CONNECTED(x, kernel, bias, keep_num_dims=True, **options)


def conv(op, x, depth, seed=0, gains=1, stride=1, **options):
    kernel = weights(depth, 3, 3, x.shape[-1], seed=seed) / np.sqrt(9 * x.shape[-1])
    kernel = np.float32(kernel * np.reshape(gains, (-1, 1, 1, 1)))
    bias = np.float32(weights(depth, seed=seed) * gains / 4)
    return op.CONV_2D(x, kernel, bias, stride_h=stride, stride_w=stride, **options)


def depthwise(op, x, **options):
    kernel, bias = weights(1, 3, 3, x.shape[-1]) / 3, weights(x.shape[-1]) / 4
    options |= {"stride_h": 1, "stride_w": 1, "depth_multiplier": 1}
    return op.DEPTHWISE_CONV_2D(x, kernel, bias, **options)


def mlp(op, x):
    for seed in range(3):
        x = op.TANH(dense(op, x, 128, seed))
    return dense(op, x, 16)


def cnn(op, x):
    x = conv(op, x, 16, **RELU)
    x = op.ADD(x, conv(op, depthwise(op, x, **RELU), 16, seed=1), **RELU)
    window = {"filter_height": 2, "filter_width": 2, "stride_h": 2, "stride_w": 2}
    x = conv(op, op.MAX_POOL_2D(x, **window), 32, seed=2, **RELU)
    return dense(op, op.MEAN(x, [1, 2]), 10)


def norm(op, x):
    centred = op.SUB(x, op.MEAN(x, [2], keep_dims=True))
    variance = op.MEAN(op.SQUARE(centred), [2], keep_dims=True)
    return op.MUL(centred, op.RSQRT(op.ADD(variance, 1e-5)))


def transformer(op, ids, mask):
    x = norm(op, op.GATHER(weights(64, 32), ids))
    query, key, value = (dense(op, x, 32, seed) for seed in range(3))
    scores = op.MUL(op.BATCH_MATMUL(query, key, adj_y=True), 0.2)
    fills = op.MUL(op.SUB(1, op.CAST(mask, like=tensor(mask.shape))), -1e9)
    x = op.ADD(x, op.BATCH_MATMUL(op.SOFTMAX(op.ADD(scores, fills), beta=1.0), value))
    return norm(op, op.ADD(x, dense(op, op.GELU(dense(op, norm(op, x), 64)), 32)))


MLP = build(mlp, (8, 64))
CNN = build(cnn, (1, 12, 12, 3))
TRANSFORMER = build(transformer, tensor((1, 12), DType.INT32), tensor((1, 1, 12), DType.INT32))


def drawn(data, count=16, seed=0):
    """Normal floats; for integers ids below 64 in the first input, and masks in the others."""
    rng, inputs = np.random.default_rng(seed), load(data).main.inputs

    def array(value):
        shape = [size if size > 0 else 3 for size in value.shape]
        if value.dtype.is_float:
            return rng.standard_normal(shape, np.float32)
        if value is inputs[0]:
            return rng.integers(0, 64, shape).astype(value.dtype.numpy)
        return np.int32(np.broadcast_to(np.arange(shape[-1]) < rng.integers(4, 13), shape))

    return [{value.name: array(value) for value in inputs} for _ in range(count)]


def snr(original, other, samples=None, runner=run):
    """In dB, for the worst output, on samples that no test quantizes with."""
    inputs = [[*each.values()] for each in samples or drawn(original, 12, seed=99)]
    expected = zip(*(run(original, each) for each in inputs), strict=True)
    actual = zip(*(runner(other, each) for each in inputs), strict=True)
    pairs = zip(map(np.float64, expected), map(np.float64, actual), strict=True)
    return min(10 * np.log10(a.var() / (np.mean((a - b) ** 2) + 1e-30)) for a, b in pairs)
