"""Work that nothing reads, and linear layers that can be moved or merged."""

from circlepass.ir import Padding
from tests.support.random_graphs.arithmetic import step, unary
from tests.support.random_graphs.draft import motif, need
from tests.support.random_graphs.layers import UNIT_STRIDES, conv, dense, depthwise, layer
from tests.support.random_graphs.transformers import attention, layer_norm, rms_norm


def _part(g, x):
    axis = g.random.randrange(x.rank)
    size = x.shape[axis]
    need(size > 1)
    first = g.random.randrange(size)
    kind = g.pick("GATHER", "SLICE", "STRIDED_SLICE")
    if kind == "GATHER":
        return g.GATHER(x, g.ints(g.pick(first, [first], [size - 1, 0, 0])), axis=g.axis(x, axis))
    begin = [first * (place == axis) for place in range(x.rank)]
    if kind == "SLICE":
        return g.SLICE(x, begin, [1 if place == axis else -1 for place in range(x.rank)])
    begin[axis], strides = g.pick(first, first - size), [1] * x.rank
    strides[axis] = g.pick(1, 1, 2, -1)
    shrink = 2**axis * (strides[axis] == 1 and g.chance())
    end = [each + 1 for each in begin]
    return g.STRIDED_SLICE(
        x, begin, end, strides, end_mask=2**x.rank - 1 - shrink, shrink_axis_mask=shrink
    )


@motif(4)
def read_in_part(g, x):
    y = x
    for _ in range(g.pick(1, 2, 3)):
        need(y.shape)
        y = g.pick(dense, dense, layer, _pointwise, attention, layer_norm, rms_norm, unary)(g, y)
    need(y.shape)
    if y.shape == x.shape and g.chance():
        y = g.ADD(x, y)
    if g.chance(0.2):
        y = g.CONCATENATION(y, g.TANH(y), axis=g.axis(y))
    if g.chance(0.2):
        g.outputs.append(_part(g, y))
    return _part(g, y)


def _pointwise(g, x, channels=None):
    x, channels = g.with_rank(x, 4), channels or g.pick(1, 2, 8, 16)
    kernel = g.weights(channels, 1, 1, x.shape[3])
    return g.CONV_2D(x, kernel, g.floats(channels), **UNIT_STRIDES)


def _enlarged(g, x, size=None):
    x = g.static(x, 4)
    size = size or [g.pick(2 * n, 2 * n, 3 * n, n + 1, n) for n in x.shape[1:3]]
    mode = g.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    return g.call(g.pick("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), x, size, **mode)


@motif(3)
def enlarged_before_layer(g, x):
    y = _enlarged(g, x)
    if g.chance(0.3):
        parts = [y, _enlarged(g, _pointwise(g, x), list(y.shape[1:3]))]
        y = g.CONCATENATION(*parts, axis=g.pick(3, -1))
    y = g.pick(step, unary)(g, y) if g.chance(0.3) else y
    return g.pick(_pointwise, _pointwise, dense, unary, depthwise)(g, y)


@motif(2)
def averaged_after_layer(g, x):
    y = g.pick(_pointwise, _pointwise, dense)(g, x)
    y = step(g, y) if g.chance(0.3) else y
    if y.rank == 4 and g.chance():
        window = {"filter_height": 2, "filter_width": g.pick(1, 2, 3), "padding": g.pick(*Padding)}
        return g.AVERAGE_POOL_2D(y, stride_h=2, stride_w=g.pick(1, 2), **window)
    axes = [1, 2] if y.rank == 4 and g.chance() else [g.axis(y)]
    return g.call(g.pick("MEAN", "MEAN", "SUM"), y, axes, keep_dims=g.chance())


@motif(3)
def summed_branches(g, x):
    x = g.with_rank(x, 4)
    channels, is_depthwise = x.shape[3], g.chance(0.3)
    window = g.pick(UNIT_STRIDES, UNIT_STRIDES, {"stride_h": 2, "stride_w": 2})

    def branch():
        size, bias = g.pick((1, 1), (3, 3), (1, 3), (2, 2)), g.floats(channels)
        if is_depthwise:
            kernel = g.weights(1, *size, channels, axis=3)
            y = g.DEPTHWISE_CONV_2D(x, kernel, bias, depth_multiplier=1, **window)
        else:
            y = g.CONV_2D(x, g.weights(channels, *size, channels), bias, **window)
        return step(g, y) if g.chance(0.3) else y

    total = branch()
    for _ in range(g.pick(1, 1, 2)):
        skip = g.pick(x, g.MUL(x, g.operand(x)))
        other = skip if window is UNIT_STRIDES and g.chance(0.3) else branch()
        total = g.call(g.pick("ADD", "ADD", "SUB"), total, other)
    return total


@motif(3)
def layers_in_a_row(g, x):
    if g.chance(0.4):
        order = g.random.sample([_pointwise, g.pick(_pointwise, conv, depthwise)], 2)
        return order[1](g, order[0](g, x))
    kept = {"keep_num_dims": True}
    y = dense(g, dense(g, x, g.pick(1, 2, 16), **kept), 4, **kept)
    return g.ADD(dense(g, x, 4, **kept), g.MUL(y, g.number(0.5))) if g.chance() else y
