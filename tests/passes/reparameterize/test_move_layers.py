"""Layers and functions change places with what enlarges or shrinks a tensor."""

import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DType
from tests.passes.reparameterize.parts import (
    SAME,
    bilinear,
    conv,
    fc,
    matmul,
    nearest,
    pool,
    results_of,
)
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, tensor, weights
from tests.support.layers import RELU, half, int8, unpacked_int8

LAYERS = "move_layers_to_small_tensors"
FUNCTIONS = "move_functions_to_small_tensors"
SPLIT = "split_layers_over_concatenation"
PRODUCTS = ("CONV_2D", "FULLY_CONNECTED")
SMALL, LARGE = (1, 4, 4, 64), (1, 16, 16, 64)
TWICE = np.repeat(np.arange(4, dtype=np.int32), 4)
TO_NCHW, TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


def spread(op, x, copy):
    return op.RESHAPE(copy(op.RESHAPE(x, [1, 4, 1, 4, 1, 64])), LARGE)


COPIES = {
    "nearest": lambda op, x: nearest(op, x, half_pixel_centers=True),
    "gathers": lambda op, x: op.GATHER(op.GATHER(x, TWICE, axis=1), TWICE, axis=2),
    "gathers in NCHW": lambda op, x: op.TRANSPOSE(
        op.GATHER(op.GATHER(op.TRANSPOSE(x, TO_NCHW), TWICE, axis=2), TWICE, axis=-1), TO_NHWC
    ),
    "tile": lambda op, x: op.TILE(x, [1, 4, 4, 1]),
    "broadcast": lambda op, x: spread(op, x, lambda v: op.BROADCAST_TO(v, [1, 4, 4, 4, 4, 64])),
    "ones": lambda op, x: spread(op, x, lambda v: op.MUL(np.ones((4, 1, 4, 64), np.float32), v)),
    "itself": lambda op, x: op.CONCATENATION(x, x, x, x, axis=1),
}
ENLARGEMENTS = COPIES | {"bilinear": lambda op, x: bilinear(op, x, align_corners=True)}


@pytest.mark.parametrize("way", ENLARGEMENTS)
def test_a_layer_goes_before_what_enlarges(way):
    data = build(lambda op, x: conv(op, ENLARGEMENTS[way](op, x), 8, **RELU), SMALL)
    after = assert_fires(data, LAYERS)
    assert results_of(after, *PRODUCTS) == [16 * 8]
    assert ("RELU" in ops_of(after)) == (way == "bilinear")


@pytest.mark.parametrize(
    "layer",
    [
        lambda op, x: fc(op, x, 8, keep_num_dims=False),
        lambda op, x: fc(op, op.RESHAPE(x, [1, 256, 64]), 8, bias=0),
        lambda op, x: matmul(op, x, 8),
        lambda op, x: conv(op, x, 8, store=half),
        lambda op, x: conv(op, x, 8, store=unpacked_int8),
    ],
)
def test_any_kind_of_layer_moves(layer):
    after = assert_fires(build(lambda op, x: layer(op, bilinear(op, x)), SMALL), LAYERS)
    assert results_of(after, *PRODUCTS) == [16 * 8]


def test_channels_that_come_first_are_brought_to_the_layer():
    def body(op, x):
        return conv(op, op.TRANSPOSE(op.TILE(x, [1, 1, 4, 4]), TO_NHWC), 8)

    assert results_of(assert_fires(build(body, (1, 64, 4, 4)), LAYERS), *PRODUCTS) == [16 * 8]


def test_layers_that_share_a_resize_all_move_at_any_batch():
    def body(op, x):
        large = bilinear(op, x)
        return [conv(op, large, 4), conv(op, large, 8)]

    after = assert_fires(build(body, (-1, 4, 4, 64)), None)
    assert {n.inputs[0].is_input for n in load(after).nodes() if n.op == "CONV_2D"} == {True}


@pytest.mark.parametrize(
    "shrink",
    [
        lambda op, y: op.MEAN(y, [1, 2]),
        lambda op, y: op.MEAN(op.TRANSPOSE(y, TO_NCHW), [-1, 2], keep_dims=True),
        lambda op, y: op.SUM(op.RESHAPE(y, [1, 256, 96]), [1]),
        lambda op, y: pool(op, y, 16, 16, **RELU),
        lambda op, y: pool(op, y, 20, 16, SAME),
        lambda op, y: bilinear(op, y, 1),
    ],
)
def test_a_layer_goes_after_what_shrinks(shrink):
    after = assert_fires(build(lambda op, x: shrink(op, conv(op, x, 96)), LARGE), LAYERS)
    assert results_of(after, *PRODUCTS) == [96]


def test_a_mean_over_any_number_of_tokens_goes_first():
    data = build(lambda op, x: op.MEAN(fc(op, x, 64), [1]), (-1, -1, 64))
    assert [node.op for node in load(assert_fires(data, None)).nodes()] == ["MEAN", PRODUCTS[1]]


def centred(op, x):
    y = conv(op, x, 96)
    return op.SUB(y, op.MEAN(y, [1, 2], keep_dims=True))


@pytest.mark.parametrize(
    ("body", "shape", "reason"),
    [
        (lambda op, x: conv(op, bilinear(op, x), 8, (3, 3)), SMALL, SILENT),
        (lambda op, x: conv(op, bilinear(op, x), 8, stride=2), SMALL, SILENT),
        (lambda op, x: conv(op, bilinear(op, x), 8, groups=2), SMALL, SILENT),
        (lambda op, x: conv(op, bilinear(op, x, 4), 64), LARGE, SILENT),
        (lambda op, x: conv(op, bilinear(op, x, 64), 8), (1, -1, -1, 64), SILENT),
        (lambda op, x: conv(op, pool(op, x, 2, 2), 16), (1, -1, -1, 64), SILENT),
        (lambda op, x: conv(op, op.TILE(x, [1, 4, 4, 2]), 8), SMALL, SILENT),
        (lambda op, x: conv(op, op.TRANSPOSE(bilinear(op, x), TO_NCHW), 8), SMALL, SILENT),
        (lambda op, x: conv(op, pool(op, x, 3, 1, SAME, **RELU), 8), LARGE, SILENT),
        (lambda op, x: conv(op, bilinear(op, x), 8, store=int8), SMALL, "dynamic-range"),
        (lambda op, x: op.MEAN(conv(op, x, 96, bias=1e4), [1, 2]), LARGE, "lose digits"),
        (lambda op, x: op.MEAN(conv(op, x, 96, **RELU), [1, 2]), LARGE, SILENT),
        (lambda op, x: op.MEAN(conv(op, x, 96), [1, 3]), LARGE, SILENT),
        (lambda op, x: op.SUM(fc(op, x, 96), [1]), (1, -1, 64), "not fixed"),
        (centred, LARGE, SILENT),
    ],
)
def test_a_layer_stays(body, shape, reason):
    assert_stays(build(body, shape), LAYERS, reason)


def swish(op, x):
    y = op.MUL(x, weights(1, 1, 1, 64))
    return op.MUL(y, op.LOGISTIC(y), **RELU)


@pytest.mark.parametrize("way", COPIES)
def test_a_function_goes_before_a_copy(way):
    after = assert_fires(build(lambda op, x: swish(op, COPIES[way](op, x)), SMALL), FUNCTIONS)
    assert results_of(after, "LOGISTIC") == [16 * 64]


def test_a_function_goes_after_a_smaller_copy():
    after = assert_fires(build(lambda op, x: nearest(op, swish(op, x), 4), LARGE), FUNCTIONS)
    assert results_of(after, "LOGISTIC", "MUL") == [16 * 64] * 3


def test_a_function_moves_as_far_as_its_constants_allow():
    data = build(lambda op, x: op.ADD(op.TANH(nearest(op, x)), weights(16, 1)), SMALL)
    assert results_of(assert_fires(data, FUNCTIONS), "TANH", "ADD") == [16 * 64, 256 * 64]


@pytest.mark.parametrize(
    "body",
    [
        lambda op, x, y: op.TANH(bilinear(op, x)),
        lambda op, x, y: op.MUL(nearest(op, x), y),
        lambda op, x, y: op.MUL(nearest(op, x), weights(16, 16, 64)),
        lambda op, x, y: op.SOFTMAX(op.TILE(x, [1, 1, 1, 2]), beta=1.0),
        lambda op, x, y: op.TANH(nearest(op, y, 4)),
        lambda op, x, y: nearest(op, op.MUL(y, weights(16, 1)), 4),
    ],
)
def test_a_function_stays(body):
    assert_stays(build(body, SMALL, LARGE), FUNCTIONS, SILENT)


@pytest.mark.parametrize("resize", [bilinear, nearest])
@pytest.mark.parametrize("option", ["align_corners", "half_pixel_centers"])
@pytest.mark.parametrize("x", [tensor(LARGE), tensor(LARGE, DType.INT8, 0.1, 3)], ids=["f", "i"])
def test_a_resize_to_the_same_size_goes(resize, option, x):
    def body(op, x):
        return op.REVERSE_V2(resize(op, x, like=x, **{option: True}), [1])

    assert_fires(build(body, x), "remove_unnecessary_resize", {"REVERSE_V2": 1})


def test_a_resize_to_a_computed_size_goes_only_if_that_is_its_own():
    def resized(op, x, like):
        return op.SIN(
            op.RESIZE_BILINEAR(x, op.SLICE(op.SHAPE(like, out_type=DType.INT32), [1], [2]))
        )

    shape = (1, -1, -1, 3)
    assert_fires(build(lambda op, x: resized(op, x, x), shape), None, {"SIN": 1})
    assert_stays(build(resized, shape, shape), "remove_unnecessary_resize", SILENT)


def test_a_resize_stays_where_the_size_can_change_or_the_pixels_shift():
    assert_stays(build(lambda op, x: op.SIN(bilinear(op, x)), LARGE), None, SILENT)
    both = {"align_corners": True, "half_pixel_centers": True}
    data = build(lambda op, x: op.SIN(nearest(op, x, **both)), LARGE)
    assert_stays(data, "remove_unnecessary_resize", SILENT)


def neck(op, x, y, store=half, **options):
    return conv(op, op.CONCATENATION(y, nearest(op, x), y, axis=3), 16, store=store, **options)


def test_a_layer_splits_over_a_concatenation():
    after = assert_fires(build(lambda op, x, y: neck(op, x, y, **RELU), SMALL, LARGE), SPLIT)
    assert sorted(results_of(after, "CONV_2D")) == [16 * 16, 256 * 16]
    assert ops_of(after)["DEQUANTIZE"] == 2


def test_a_head_of_enlarged_parts_merges_with_the_layers_above():
    def body(op, *parts):
        large = [op.TRANSPOSE(bilinear(op, fc(op, each, 64)), TO_NCHW) for each in parts]
        return conv(op, op.TRANSPOSE(op.CONCATENATION(*large, axis=1), TO_NHWC), 32, **RELU)

    after = assert_fires(build(body, (1, 2, 2, 48), (1, 4, 4, 32), (1, 8, 8, 16)), None)
    assert sorted(results_of(after, *PRODUCTS)) == [4 * 32, 16 * 32, 64 * 32]


def test_parts_in_another_layout_split_too():
    def body(op, x, y):
        joint = op.CONCATENATION(op.TILE(x, [1, 1, 4, 4]), y, axis=1)
        return fc(op, op.RESHAPE(op.TRANSPOSE(joint, TO_NHWC), [256, 72]), 8)

    after = assert_fires(build(body, (1, 64, 4, 4), (1, 8, 16, 16)), SPLIT)
    assert sorted(results_of(after, *PRODUCTS)) == [16 * 8, 256 * 8]


@pytest.mark.parametrize("fill", [bilinear, lambda op, x: op.BROADCAST_TO(x, LARGE)])
def test_a_pooled_branch_is_added_without_a_copy(fill):
    def body(op, x):
        pooled = fill(op, op.MEAN(x, [1, 2], keep_dims=True))
        return conv(op, op.CONCATENATION(x, pooled, axis=-1), 32, **RELU)

    assert_fires(build(body, LARGE), SPLIT, {"MEAN": 1, "CONV_2D": 2, "ADD": 1})


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda op, x, y: neck(op, x, y, int8), "dynamic-range"),
        (lambda op, x, y: neck(op, x, y, unpacked_int8), "quantized or sparse"),
        (lambda op, x, y: conv(op, op.CONCATENATION(nearest(op, x), y, axis=1), 8), SILENT),
        (lambda op, x, y: conv(op, op.CONCATENATION(x, nearest(op, y, 4), axis=3), 64), SILENT),
    ],
)
def test_a_layer_stays_whole(body, reason):
    assert_stays(build(body, SMALL, LARGE), SPLIT, reason)
