"""Operators that XNNPACK hands back, or has only a slow kernel for."""

from itertools import product

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from circlepass.ir import DType, Padding
from tests.support import (
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    ops_of,
    tensor,
    weights,
)
from tests.support.layers import RELU, STRIDES, half, int8, plain


def is_whole_in_xnnpack(data):
    interpreter = Interpreter(model_content=data)
    interpreter.allocate_tensors()
    parts = [each for each in interpreter._get_ops_details() if each["op_name"] == "DELEGATE"]
    ends = {each["index"] for each in interpreter.get_output_details()}
    starts = {each["index"] for each in interpreter.get_input_details()}
    return len(parts) == 1 and ends <= {*parts[0]["outputs"]} and starts <= {*parts[0]["inputs"]}


def mirrored(x, widths, mode=0):
    return build(lambda op, x: op.MIRROR_PAD(x, widths, like=tensor_like(x), mode=mode), x)


def tensor_like(x):
    like = x.detached()
    like.shape = None
    return like


@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize(
    ("x", "widths"),
    [
        ((1, 16, 16, 4), [[0, 0], [1, 1], [1, 1], [0, 0]]),
        ((2, 3, 12, 12), [[0, 0], [0, 0], [4, 0], [2, 3]]),
        (tensor((1, 16, 16, 4), DType.INT8, 0.1, 3), [[0, 0], [3, 3], [3, 3], [0, 0]]),
    ],
)
def test_a_mirror_pad_stays_inside_xnnpack(x, widths, mode):
    data, target = mirrored(x, widths, mode), None
    if mode == 1 and x == (2, 3, 12, 12):
        # Android's delegate leaves the symmetric mode to the CPU, and would fail on the slices.
        assert_stays(data, None, "fails on STRIDED_SLICE on a batch")
        target = "litert"
    after = assert_fires(data, None, target=target)
    assert is_whole_in_xnnpack(after) and not is_whole_in_xnnpack(data)


def test_a_mirror_pad_is_right_at_any_size_and_width():
    data = mirrored((1, 16, 16, 4), [[0, 0], [2, 1], [1, 2], [0, 0]])
    assert_same_values(data, assert_fires(data, None), [weights(2, 5, 9, 4)])
    assert_fires(mirrored((-1, -1, 4), [[0, 0], [2, 2], [0, 0]]), None)
    wide = {"CONCATENATION": 1, "REVERSE_V2": 2, "STRIDED_SLICE": 2}
    assert_fires(mirrored((1, 2000), [[0, 0], [200, 200]]), None, wide)


def test_a_mirror_pad_stays_where_it_is_small_or_has_a_kernel():
    widths = [[0, 0], [1, 1], [1, 1], [0, 0]]
    assert_stays(mirrored((1, 4, 4, 4), widths), None, SILENT)
    for target in ("gpu", "micro"):
        assert_stays(mirrored((1, 16, 16, 4), widths), None, SILENT, target=target)
    assert_stays(mirrored((1, 3), [[0, 0], [3, 0]]), "decompose_mirror_pad", "wider than")


def depthwise(kernel, shape=(1, 12, 13, 8), store=plain, times=1, **options):
    def body(op, x):
        count = shape[3] * times
        filters = store(op, weights(1, *kernel, count), 3)
        settings = STRIDES | {"depth_multiplier": times} | options
        return op.DEPTHWISE_CONV_2D(x, filters, weights(count), **settings)

    return build(body, shape)


@pytest.mark.parametrize(
    ("data", "parts"),
    [
        (depthwise((7, 7), **RELU), 3),
        (depthwise((7, 7), (-1, 12, 13, 8), half), 3),
        (depthwise((9, 9), (4, 12, 13, 8), stride_h=2, stride_w=2), 4),
        (depthwise((7, 7), dilation_h_factor=2), 3),
        (depthwise((1, 31), (1, 1, 200, 8)), 2),
        (depthwise((1, 31), (1, 1, 200, 8), padding=Padding.VALID), 2),
        (depthwise((7, 7), (1, 31, 30, 8), padding=Padding.VALID, stride_h=2, stride_w=2), 3),
        (depthwise((6, 6), dilation_w_factor=2), 2),
        (depthwise((13, 13)), 9),
    ],
)
def test_a_large_depthwise_filter_becomes_a_sum(data, parts):
    after = assert_fires(data, None)
    assert ops_of(after)["DEPTHWISE_CONV_2D"] == parts
    assert is_whole_in_xnnpack(after)
    assert_same_values(data, after, [weights(2, 33, 34, 8)])


def test_depthwise_filters_that_stay():
    for data in (depthwise((5, 5)), depthwise((7, 7), (1, 32, 32, 3)), depthwise((7, 7), times=2)):
        assert_stays(data, None, SILENT)
    assert_stays(depthwise((7, 7)), None, SILENT, target="gpu")
    name = "decompose_large_depthwise"
    assert_fires(depthwise((7, 7), times=2), name, {"ADD": 2, "DEPTHWISE_CONV_2D": 3})
    assert_stays(depthwise((7, 7), store=int8), name, "not plain float")
    assert_stays(depthwise((6, 6), stride_w=2), name, "depends on the size")


def test_groups_of_one_channel_are_a_depthwise_convolution():
    def grouped(side, count):
        filters, bias = weights(count, side, side, 1), weights(count)
        return build(lambda op, x: op.CONV_2D(x, filters, bias, **STRIDES, **RELU), (1, 12, 12, 8))

    assert_fires(grouped(7, 8), None, {"ADD": 2, "DEPTHWISE_CONV_2D": 3})
    assert_fires(grouped(3, 16), "replace_grouped_conv_with_depthwise", {"DEPTHWISE_CONV_2D": 1})
    assert_stays(grouped(3, 8), None, SILENT)


def spread(shape, kernel, strides, padding, extra=0, bias=(4,), store=plain, **options):
    sizes = [
        (n * step + (side - step) * (padding == Padding.VALID)) + extra * (step > 1)
        for n, side, step in zip(shape[1:3], kernel, strides, strict=True)
    ]

    def body(op, x):
        return op.TRANSPOSE_CONV(
            [shape[0], *sizes, 4],
            store(op, weights(4, *kernel, shape[3])),
            x,
            *([weights(*bias)] if bias else []),
            **{"stride_h": strides[0], "stride_w": strides[1], "padding": padding} | options,
        )

    return build(body, shape)


def test_a_transposed_convolution_in_each_geometry():
    for (side, step), padding, extra in product(
        [(2, 2), (4, 2), (6, 2), (3, 3), (6, 3)], (Padding.SAME, Padding.VALID), (0, 1)
    ):
        extra *= 1 if padding == Padding.VALID else -1
        data = spread((2, 3, 4, 2), (side, side), (step, step), padding, extra, **RELU)
        assert "DEPTH_TO_SPACE" in ops_of(assert_fires(data, "decompose_transpose_conv"))


@pytest.mark.parametrize(
    "data",
    [
        spread((1, 8, 8, 3), (4, 4), (2, 2), Padding.SAME, bias=(1, 1, 1, 4), store=half),
        spread((1, 8, 8, 16), (2, 2), (2, 2), Padding.VALID, bias=None),
        spread((1, 1, 64, 3), (1, 16), (1, 8), Padding.SAME),
        spread((1, 64, 1, 3), (8, 1), (4, 1), Padding.VALID),
    ],
)
def test_a_transposed_convolution_becomes_a_plain_one(data):
    after = assert_fires(data, None)
    assert "TRANSPOSE_CONV" not in ops_of(after) and is_whole_in_xnnpack(after)


def test_transposed_convolutions_that_stay():
    assert_stays(spread((16, 2, 2, 3), (4, 4), (2, 2), Padding.SAME), None, SILENT)
    name = "decompose_transpose_conv"
    assert_stays(spread((1, 8, 8, 3), (3, 3), (2, 2), Padding.SAME), name, "no multiple")
    assert_stays(spread((1, 8, 8, 3), (4, 4), (4, 2), Padding.SAME), name, "strides differ")


def test_a_flat_bias_lets_xnnpack_take_the_layer():
    data = spread((1, 8, 8, 3), (3, 3), (2, 2), Padding.SAME, bias=(1, 1, 1, 4))
    after = assert_fires(data, None, {"TRANSPOSE_CONV": 1})
    assert is_whole_in_xnnpack(after) and not is_whole_in_xnnpack(data)


def test_a_hard_sigmoid_stays_inside_xnnpack():
    data = build(lambda op, x: op.RELU_0_TO_1(op.ADD(op.MUL(x, 0.2), 0.5)), (2, 8))
    after = assert_fires(data, None, {"ADD": 1, "MUL": 1, "RELU": 1})
    assert is_whole_in_xnnpack(after) and not is_whole_in_xnnpack(data)
    assert_same_values(data, after, [np.linspace(-9, 9, 16, dtype="f").reshape(2, 8)])


def test_computed_weights_at_rank_4_are_a_product():
    def body(op, x, keys):
        return op.FULLY_CONNECTED(x, keys, None, keep_num_dims=True)

    data = build(body, (1, 1, 6, 4), (5, 4))
    after = assert_fires(data, None, target="litert")
    assert is_whole_in_xnnpack(after) and not is_whole_in_xnnpack(data)
    assert_stays(data, None, "Android's GPU delegate fails on BATCH_MATMUL with adj_x or adj_y")
