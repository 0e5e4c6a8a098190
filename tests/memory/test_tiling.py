"""Strips of every style give the bits of the whole, in the tflite-micro wheel."""

from functools import partial
from itertools import product

import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DYNAMIC
from circlepass.memory.costs import divisions, multiply_adds
from circlepass.memory.stages import stage_of
from circlepass.memory.strips import Strips, Style
from circlepass.memory.tiling import tile
from tests.support import build, layers, ops_of, run
from tests.support.fitting import bits_in_micro, cut_anywhere, drawn_inputs, planned
from tests.support.random_graphs.convnets import network, random_network

STYLES = [Style(*each) for each in product([False, True], repeat=3)]


def two_layers(net, x):
    return net.conv(net.conv(x, 8), 4, (5, 3), (2, 1))


def cut(data, style, axis=1, count=3):
    model = load(data)
    strips = Strips(stage_of(model.main.nodes, axis), style)
    last = strips.last_border
    tile(model.main, [(strips, [n * last // count for n in range(count + 1)])])
    return planned(model)


def products(data):
    return sum(map(multiply_adds, load(data).nodes()))


@pytest.mark.parametrize("style", STYLES, ids=str)
def test_each_style_gives_the_same_bits(style):
    data = network(two_layers, (1, 31, 16, 4))
    result = cut(data, style)
    assert bits_in_micro(result) == bits_in_micro(data)
    assert ops_of(result)["CONV_2D"] == 6
    is_free = style.hands_on_halos and style.pads_explicitly
    assert (products(result) == products(data)) == is_free


def test_a_block_is_split_along_its_channels_at_no_cost():
    data = network(lambda net, x: net.conv(net.conv(x, 26, (1, 1)), None), (1, 8, 8, 4))
    result = cut(data, Style(), axis=3)
    assert bits_in_micro(result) == bits_in_micro(data)
    assert ops_of(result) == {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "CONCATENATION": 1}
    assert products(result) == products(data)


def test_many_strips_are_joined_ten_at_a_time():
    data = network(two_layers, (1, 48, 16, 4))
    assert bits_in_micro(cut(data, Style(), count=24)) == bits_in_micro(data)


@pytest.mark.parametrize("xnnpack", [False, True])
def test_litert_still_runs_any_batch(xnnpack):
    data = network(two_layers, (DYNAMIC, 31, 16, 4))
    x = drawn_inputs(data, batch=3)
    result = cut(data, Style(hands_on_halos=True))
    np.testing.assert_array_equal(run(result, x, xnnpack=xnnpack), run(data, x, xnnpack=xnnpack))


def test_the_estimate_of_added_products_is_exact():
    data = network(two_layers, (1, 32, 16, 4))
    model = load(data)
    strips = Strips(stage_of(model.main.nodes, 1), Style())
    division = [*divisions(strips, 0, {})][2]
    tile(model.main, [(strips, division.borders)])
    assert products(planned(model)) - products(data) == division.price.products > 0


@pytest.mark.parametrize(
    ("body", "shape", "axis"),
    [
        (two_layers, (1, DYNAMIC, 16, 4), 1),
        (two_layers, (1, 16, 16, 4), 3),
        (lambda net, x: net.op.MEAN(x, [1], keep_dims=True, like=net.tensor()), (1, 8, 8, 4), 1),
        (lambda net, x: net.op.MIRROR_PAD(x, [[0, 0], [1, 1], [0, 0], [0, 0]]), (1, 8, 8, 4), 1),
        (lambda net, x: net.op.CONCATENATION(x, x, axis=1), (1, 8, 8, 4), 1),
        (lambda net, x: net.op.RESIZE_BILINEAR(x, [24, 24], like=x), (1, 8, 8, 4), 1),
        (
            lambda net, x: net.op.RESIZE_BILINEAR(x, [16, 16], align_corners=True, like=x),
            (1, 8, 8, 4),
            1,
        ),
    ],
    ids=["dynamic_rows", "all_channels_read", "mean", "mirror", "joined_rows", "thirds", "corners"],
)
def test_an_axis_that_does_not_pass_is_not_cut(body, shape, axis):
    assert stage_of(load(network(body, shape)).main.nodes, axis) is None


def test_a_dynamic_range_layer_is_not_cut():
    for store in (layers.plain, layers.int8):
        nodes = load(build(partial(layers.conv, store=store), (1, 8, 8, 4))).main.nodes
        assert (stage_of(nodes, 1) is None) == (store is layers.int8)


@pytest.mark.parametrize("seed", range(12))
def test_random_stages_keep_their_bits(seed):
    data = random_network(seed)
    found = [*map(bits_in_micro, cut_anywhere(data, seed, tries=8))]
    assert found
    assert found == [bits_in_micro(data)] * len(found)
