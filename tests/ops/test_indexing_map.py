"""The operators' indexing maps, held against LiteRT."""

import numpy as np
import pytest

from circlepass.formats import pack
from circlepass.ir import DType, Node, Padding
from circlepass.ir.copying import model_of
from circlepass.ops import (
    AxisCut,
    Builder,
    Regrouped,
    Sliding,
    Upsampled,
    Window,
    axis_sources,
    indexing_map,
    passed_axes,
)
from tests.ops.test_evaluate import CASES, IMAGE, X, case, graph_for, ints
from tests.support import run, tensor, weights

IMAGES = weights(2, 6, 4, 4)
WINDOW = {"padding": Padding.VALID, "stride_h": 2, "stride_w": 1}
SAME = {"padding": Padding.SAME}
NOT_EVALUATED = [
    *(
        case(op, IMAGES, filter_height=2, filter_width=3, **WINDOW)
        for op in ("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")
    ),
    *(case(op, IMAGES, ints(3, 5)) for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")),
    *(case(op, IMAGES, block_size=2) for op in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")),
    *(case(op, IMAGES, ints(12, 16)) for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")),
    case("L2_NORMALIZATION", X),
    case("CONV_2D", IMAGES, weights(6, 2, 2, 2), weights(6), **WINDOW),
    case("DEPTHWISE_CONV_2D", IMAGES, weights(1, 2, 2, 4), weights(4), **WINDOW),
    case("CONV_2D", IMAGES, weights(6, 1, 1, 4), weights(6), **WINDOW),
    case("MAX_POOL_2D", IMAGES, filter_height=4, filter_width=1, **WINDOW | SAME),
    case("CONV_2D", IMAGES, weights(6, 1, 2, 4), weights(6), **WINDOW | SAME),
    case("RESHAPE", IMAGES, ints(2, 3, 8, 4)),
    case("SELECT", X > 0, X, -X),
    case("TOPK_V2", X, np.int32(2)),
]


def computed(op, operands, options):
    return run(pack(model_of(graph_for(op, operands, options))).to_bytes(), [], xnnpack=False)


@pytest.mark.parametrize(("op", "operands", "options"), [*CASES, *NOT_EVALUATED])
def test_rolling_the_sources_of_an_axis_rolls_the_results(op, operands, options):
    (node,) = graph_for(op, operands, options).nodes
    results = computed(op, operands, options)
    for axis, sources in enumerate(axis_sources(node)):
        if sources is not None:
            rolled = [
                np.roll(x, 1, sources[n]) if n in sources else x for n, x in enumerate(operands)
            ]
            for new, old in zip(computed(op, rolled, options), results, strict=True):
                np.testing.assert_allclose(new, np.roll(old, 1, axis), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("op", "operands", "options", "sources"),
    [
        ("ADD", [X, weights(3, 1)], {}, [{0: 0}, {0: 1, 1: 0}, {0: 2}]),
        ("SUM", [X, [-2]], {}, [{0: 0}, {0: 2}]),
        ("SUM", [X, [-2]], {"keep_dims": True}, [{0: 0}, None, {0: 2}]),
        ("SOFTMAX", [X], {}, [{0: 0}, {0: 1}, None]),
        ("SPLIT", [0, X], {"num_splits": 2}, [None, {1: 1}, {1: 2}]),
        ("SLICE", [X, [0, 1, 0], [2, 2, -1]], {}, [{0: 0}, None, {0: 2}]),
        ("TRANSPOSE", [X, [2, 0, 1]], {}, [{0: 2}, {0: 0}, {0: 1}]),
        ("FULLY_CONNECTED", [X, weights(5, 4), None], {}, [None, {1: 0}]),
        ("BATCH_MATMUL", [X, weights(5, 4)], {"adj_y": True}, [{0: 0}, {0: 1}, {1: 0}]),
        (
            "CONV_2D",
            [IMAGE, weights(3, 1, 1, 2), weights(3)],
            WINDOW,
            [{0: 0}, None, {0: 2}, {1: 0, 2: 0}],
        ),
        ("SUM", [X, tensor((1,), DType.INT32)], {"keep_dims": True}, []),
    ],
)
def test_the_axes_that_pass(op, operands, options, sources):
    assert axis_sources(Builder().node(op, operands, options)) == sources


def predicted(entry, x, place, shape, axis, index):
    """The elements of the input `x` that the map gives to one `index` along an axis of `shape`."""
    mask = np.zeros(x.shape, bool)
    match entry:
        case Regrouped():
            mask.reshape(np.prod(shape[:axis], dtype=int), shape[axis], -1)[:, index] = True
        case AxisCut(axis=None):
            mask[...] = True
        case AxisCut():
            mask.swapaxes(0, entry.axis)[entry.cut][index] = True
        case Upsampled():
            middle = index // entry.factor
            mask.swapaxes(0, axis)[max(middle - entry.reach, 0) : middle + entry.reach + 1] = True
        case Sliding():
            rows = mask[None] if entry.axis is None else mask.swapaxes(0, entry.axis)
            window = entry.windows[place]
            assert window.count(len(rows)) == shape[axis]
            taps = window.reads(range(index, index + 1), len(rows))[:: window.dilation]
            rows[[tap for tap in taps if 0 <= tap < len(rows)]] = True
    return mask


def moves_places(each):
    entries = indexing_map(graph_for(*each.values).nodes[0]) or ()
    return any(isinstance(entry, AxisCut | Regrouped | Sliding | Upsampled) for entry in entries)


@pytest.mark.parametrize(
    ("op", "operands", "options"), [*filter(moves_places, CASES + NOT_EVALUATED)]
)
def test_a_place_reads_what_the_map_says_and_nothing_else(op, operands, options):
    (node,) = graph_for(op, operands, options).nodes
    (result,) = computed(op, operands, options)
    for axis, entry in enumerate(indexing_map(node)):
        if entry is None or isinstance(entry, dict):
            continue
        places = entry.windows if isinstance(entry, Sliding) else [0]
        for index in range(result.shape[axis]):
            others, own, is_read = list(operands), list(operands), False
            for place in places:
                x = operands[place]
                mask = predicted(entry, x, place, result.shape, axis, index)
                others[place], own[place] = np.where(mask, x, x + 100), np.where(mask, x + 100, x)
                is_read |= mask.any()
            wanted = result.take(index, axis)
            np.testing.assert_array_equal(
                computed(op, others, options)[0].take(index, axis), wanted
            )
            assert (computed(op, own, options)[0].take(index, axis) != wanted).any() == is_read


def test_a_strip_of_a_convolution_has_its_halo():
    options = {"padding": Padding.SAME, "stride_h": 2, "stride_w": 1}
    node = Builder().node("CONV_2D", [tensor((1, 9, 8, 2)), weights(4, 3, 1, 2), None], options)
    window = Window(3, 2, pads=None)
    assert indexing_map(node) == [{0: 0}, Sliding(1, {0: window}), {0: 2}, {1: 0}]
    assert [window.reads(rows, 9) for rows in (range(2), range(2, 5))] == [
        range(-1, 4),
        range(3, 10),
    ]


def test_an_axis_is_followed_from_either_input():
    node = Builder().node("GATHER", [X, ints([0], [1])], {"axis": 1})
    assert passed_axes(node) == {-3: -4, -1: -1}
    assert passed_axes(node, 1) == {-2: -3, -1: -2}


def test_ranks_that_do_not_fit_give_no_map():
    assert (
        indexing_map(
            Node("MAX_POOL_2D", [tensor((4,))], [tensor((4,))], WINDOW | {"filter_height": 2})
        )
        is None
    )
