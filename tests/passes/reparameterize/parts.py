"""Layers of any width, and the sizes at which they run."""

from math import prod

from circlepass.formats import load
from circlepass.ir import Padding
from tests.support import weights
from tests.support.layers import plain

SAME, VALID = Padding.SAME, Padding.VALID


def conv(op, x, outputs, taps=(1, 1), stride=1, *, groups=1, bias=1.0, store=plain, **options):
    """Each call on one builder has other weights."""
    depth, seed = x.shape[-1] // groups, len(op.nodes)
    kernel = weights(outputs, *taps, depth, seed=seed) / (depth * prod(taps)) ** 0.5
    options |= {"stride_h": stride, "stride_w": stride}
    operands = store(op, kernel), bias * weights(outputs, seed=seed)
    if groups == 1 or depth > 1:
        return op.CONV_2D(x, *operands, **options)
    options["depth_multiplier"] = outputs // groups
    return op.DEPTHWISE_CONV_2D(x, store(op, kernel.swapaxes(0, 3), 3), operands[1], **options)


def fc(op, x, outputs, *, bias=1.0, store=plain, **options):
    depth, seed = x.shape[-1], len(op.nodes)
    matrix = store(op, weights(outputs, depth, seed=seed) / depth**0.5)
    shift = bias * weights(outputs, seed=seed) if bias else None
    return op.FULLY_CONNECTED(x, matrix, shift, **{"keep_num_dims": True} | options)


def matmul(op, x, outputs):
    return op.BATCH_MATMUL(x, weights(x.shape[-1], outputs, seed=len(op.nodes)) / 8)


def pool(op, x, taps, stride, padding=VALID, **options):
    options |= {"stride_h": stride, "stride_w": stride, "padding": padding}
    return op.AVERAGE_POOL_2D(x, filter_height=taps, filter_width=taps, **options)


def padded(op, x, before=1, after=1):
    return op.PAD(x, [(0, 0), (before, after), (before, after), (0, 0)])


def bilinear(op, x, size=16, **options):
    return op.RESIZE_BILINEAR(x, [size, size], **options)


def nearest(op, x, size=16, **options):
    return op.RESIZE_NEAREST_NEIGHBOR(x, [size, size], **options)


def results_of(data, *ops):
    """The number of elements that each of these operators computes."""
    return [node.output.size for node in load(data).nodes() if node.op in ops]
