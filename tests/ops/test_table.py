"""What the table says of operators, held against the schemas and against LiteRT."""

import numpy as np
import pytest

from circlepass.formats import pack
from circlepass.formats.dialects import DIALECTS
from circlepass.ir import CUSTOM, DYNAMIC, DType, Padding
from circlepass.ir.copying import model_of
from circlepass.ops import CIRCLE_ONLY, Builder, axis_cuts, axis_sources
from circlepass.ops.entry import OPERATORS, Operator
from tests.ops.test_evaluate import CASES, IMAGE, X, case, graph_for, ints
from tests.support import run, tensor, weights

IMAGES = weights(2, 6, 4, 4)
WINDOW = {"padding": Padding.VALID, "stride_h": 2, "stride_w": 1}
NOT_EVALUATED = [
    *(
        case(op, IMAGES, filter_height=2, filter_width=3, **WINDOW)
        for op in ("AVERAGE_POOL_2D", "L2_POOL_2D", "MAX_POOL_2D")
    ),
    *(case(op, IMAGES, ints(3, 5)) for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")),
    *(case(op, IMAGES, block_size=2) for op in ("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")),
    case("L2_NORMALIZATION", X),
    case("CONV_2D", IMAGES, weights(6, 2, 2, 2), weights(6), **WINDOW),
    case("DEPTHWISE_CONV_2D", IMAGES, weights(1, 2, 2, 4), weights(4), **WINDOW),
    case("CONV_2D", IMAGES, weights(6, 1, 1, 4), weights(6), **WINDOW),
    case("SELECT", X > 0, X, -X),
    case("TOPK_V2", X, np.int32(2)),
]


def computed(op, operands, options):
    return run(pack(model_of(graph_for(op, operands, options))).to_bytes(), [], xnnpack=False)


@pytest.mark.parametrize(("op", "operands", "options"), [*CASES, *NOT_EVALUATED])
def test_rolling_the_sources_of_an_axis_rolls_the_results(op, operands, options):
    (node,) = graph_for(op, operands, options).nodes
    results = computed(op, operands, options)
    for axis, sources in enumerate(axis_sources(node) or ()):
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
        ("SUM", [X, tensor((1,), DType.INT32)], {"keep_dims": True}, None),
    ],
)
def test_the_axes_that_pass(op, operands, options, sources):
    assert axis_sources(Builder().node(op, operands, options)) == sources


def test_a_strided_slice_has_a_cut_for_each_axis():
    masks = {"shrink_axis_mask": 1, "new_axis_mask": 2, "ellipsis_mask": 4, "end_mask": 8}
    bounds = [-1, 0, 0, 1], [0] * 4, [1, 1, 1, 2]
    node = Builder().node("STRIDED_SLICE", [tensor((2, -1, 6)), *bounds], masks)
    assert axis_cuts(node) == [
        (0, slice(-1, None), 1, True),
        (None, slice(None), 1, False),
        (1, slice(None), DYNAMIC, False),
        (2, slice(1, None, 2), 3, False),
    ]


@pytest.mark.parametrize("op", [op for op in OPERATORS if not op.startswith(CUSTOM)])
def test_an_entry_fits_the_schemas(op):
    entry, dialect = OPERATORS[op], DIALECTS["circle" if op in CIRCLE_ONLY else "tflite"]
    assert dialect.has_operator(op)
    assert DIALECTS["tflite"].has_operator(op) != entry.is_circle_only
    named = {*entry.parameters, entry.type_option, entry.axes and entry.axes.option} - {None}
    assert named <= {*dialect.option_names(op)}
    assert not entry.options or dialect.options_table(op)


def test_a_second_entry_or_a_misspelt_fact_is_refused():
    with pytest.raises(TypeError, match="ADD has an entry already"):
        Operator("ADD")
    with pytest.raises(TypeError, match="no is_statefull"):
        Operator("CUSTOM:Counter", is_statefull=True)
