"""Convolutions, products and pools, with what can be folded into them."""

import numpy as np

from circlepass.ir import Activation, Padding
from tests.support.random_graphs.arithmetic import CLAMP_OPS, step
from tests.support.random_graphs.draft import motif, need

UNIT_STRIDES = {"stride_h": 1, "stride_w": 1}


def _window(g):
    padding = g.pick(Padding.SAME, Padding.SAME, Padding.VALID)
    return {"stride_h": g.pick(1, 1, 2), "stride_w": g.pick(1, 1, 2), "padding": padding}


def dense(g, x, units=None, **options):
    need(x.shape and x.shape[-1] > 0)
    units = units or g.pick(x.shape[-1], x.shape[-1], 1, 3, 4, 16)
    options.setdefault("keep_num_dims", g.chance(0.7))
    bias = g.floats(units) if g.chance(0.7) else None
    return g.FULLY_CONNECTED(x, g.weights(units, x.shape[-1]), bias, **options)


def conv(g, x, **options):
    x = g.with_rank(x, 4)
    channels = x.shape[3] if options else g.pick(x.shape[3], 1, 3, 4)
    kernel = g.weights(channels, g.pick(1, 2, 3), g.pick(1, 3), x.shape[3])
    return g.CONV_2D(x, kernel, g.floats(channels), **options or _window(g))


def depthwise(g, x):
    x, multiplier = g.with_rank(x, 4), g.pick(1, 1, 2)
    channels = x.shape[3] * multiplier
    kernel = g.weights(1, g.pick(1, 2), g.pick(1, 3), channels, axis=3)
    options = _window(g) | {"depth_multiplier": multiplier}
    return g.DEPTHWISE_CONV_2D(x, kernel, g.floats(channels), **options)


def transposed(g, x):
    need(g.storage != "int8")
    x, stride, size = g.static(x, 4), g.pick(1, 2), g.pick(2, 3, 4)
    padding, channels = g.pick(*Padding), g.pick(2, 4)
    sides = [n * stride + (size - stride) * (padding == Padding.VALID) for n in x.shape[1:3]]
    kernel, bias = g.weights(channels, size, size, x.shape[3]), [g.floats(channels)] * g.pick(0, 1)
    options = {"stride_h": stride, "stride_w": stride, "padding": padding}
    return g.TRANSPOSE_CONV([x.shape[0], *sides, channels], kernel, x, *bias, **options)


def pool(g, x, **options):
    kind, size = g.pick("MAX_POOL_2D", "MAX_POOL_2D", "AVERAGE_POOL_2D"), g.pick(2, 3)
    options = options or _window(g)
    return g.call(kind, g.with_rank(x, 4), filter_height=size, filter_width=2, **options)


@motif(8)
def layer(g, x):
    if g.chance(0.3):
        x = step(g, x)
    x = g.pick(dense, dense, dense, conv, conv, depthwise, transposed, pool)(g, x)
    need(0 not in x.shape)
    if g.chance(0.15):
        x = g.TRANSPOSE(x, g.random.sample(range(x.rank), x.rank))
    for _ in range(g.pick(0, 1, 2, 2)):
        x = step(g, x)
    return g.call(g.pick(*CLAMP_OPS), x) if g.chance(0.3) else x


@motif()
def parallel_layers(g, x):
    units, keep = g.pick(2, 4), g.chance()
    return g.call(g.pick("ADD", "SUB"), *(dense(g, x, units, keep_num_dims=keep) for _ in "ab"))


@motif()
def cropped_transposed(g, x):
    x, margin = transposed(g, x), g.pick(0, 1, 1)
    begin = [0, margin, margin, g.pick(0, 1)]
    size = [n - first - g.pick(first, first, 0, 1) for n, first in zip(x.shape, begin, strict=True)]
    need(min(size[1:]) > 0)
    return g.SLICE(x, begin, [-1, *size[1:]])


@motif()
def residual_block(g, x):
    x = g.with_rank(x, 4)
    x = g.ADD(conv(g, x, **UNIT_STRIDES), x)
    for _ in range(g.pick(1, 2)):
        y = pool(g, x, **UNIT_STRIDES) if g.chance(0.2) else x
        y = g.MUL(y, g.operand(y, positive=g.chance(0.8)))
        y = g.ADD(y, g.operand(y), fused_activation_function=Activation.RELU)
        y = conv(g, y, **UNIT_STRIDES)
        x = g.ADD(x, y) if g.chance(0.7) else y
    return x


@motif()
def padded_pool(g, x):
    x = g.with_rank(g.RELU(x) if g.chance(0.7) else x, 4)
    margins = g.ints([[0, 0], [1, g.pick(0, 1, 2)], [1, 1], [0, g.pick(0, 0, 0, 1)]], wide=0.3)
    if g.chance(0.7):
        x = g.PADV2(x, margins, np.float32(g.pick(0, -3, -3, 1)))
    else:
        x = g.PAD(x, margins)
    return g.pick(pool, pool, conv)(g, x)


@motif()
def computed_weights(g, x):
    rows = g.TANH(g.with_rank(x, 2))
    weights = g.TRANSPOSE(g.NEG(g.TRANSPOSE(rows, [1, 0])), [1, 0]) if g.chance(0.3) else rows
    bias = g.floats(rows.shape[0]) if rows.shape[0] > 0 and g.chance(0.3) else None
    return g.FULLY_CONNECTED(x, weights, bias, keep_num_dims=g.chance())


@motif()
def flattened_dense(g, x):
    need(x.rank > 2)
    rows = dense(g, g.with_rank(x, 2))
    return step(g, g.reshape(rows, [*x.shape[:-1], rows.shape[-1]]))
