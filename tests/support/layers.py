"""Layers to build the tests' models from. Each has C channels in and out."""

import numpy as np

from circlepass.ir import Activation, Padding, Quantization
from tests.support import weights

C = 4
IMAGE = (2, 4, 4, C)
RELU = {"fused_activation_function": Activation.RELU}
STRIDES = {"stride_h": 1, "stride_w": 1}


def plain(op, numbers, axis=0):
    return numbers


def half(op, numbers, axis=0):
    return op.DEQUANTIZE(numbers.astype(np.float16))


def int8(op, numbers, axis=0):
    """With one scale for each slice along `axis`, or one for all where that is None."""
    others = tuple(each for each in range(numbers.ndim) if each != axis)
    scale = np.abs(numbers).max(axis=others, keepdims=True) / 127
    codes = np.rint(numbers / scale).astype(np.int8)
    return op.constant(codes, quantization=Quantization.of(scale, axis=axis or 0))


def unpacked_int8(op, numbers, axis=0):
    return op.DEQUANTIZE(int8(op, numbers, axis))


def conv(op, x, store=plain, seed=0, **options):
    kernel = store(op, weights(C, 3, 3, C, seed=seed) / 4)
    return op.CONV_2D(x, kernel, weights(C, seed=seed), **STRIDES, **options)


def dwconv(op, x, store=plain, multiplier=1, **options):
    kernel, bias = store(op, weights(1, 3, 3, C * multiplier), 3), weights(C * multiplier)
    return op.DEPTHWISE_CONV_2D(x, kernel, bias, depth_multiplier=multiplier, **STRIDES, **options)


def tconv(op, x, store=plain, **options):
    kernel = store(op, weights(C, 3, 3, C))
    return op.TRANSPOSE_CONV(IMAGE, kernel, x, weights(C), **STRIDES, **options)


def fc(op, x, store=plain, seed=0, bias=True, **options):
    matrix = store(op, weights(C, C, seed=seed))
    options = {"keep_num_dims": True} | options
    return op.FULLY_CONNECTED(x, matrix, weights(C, seed=seed) if bias else None, **options)


def pool(op, x, kind="MAX_POOL_2D", **options):
    return op.call(
        kind, x, filter_height=2, filter_width=2, padding=Padding.SAME, **STRIDES, **options
    )
