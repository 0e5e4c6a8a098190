"""Shape inference, held against the shapes that LiteRT computes."""

from dataclasses import replace

import numpy as np
import pytest

from circlepass.analysis.symbols import Symbols
from circlepass.formats import load, pack
from circlepass.ir import DYNAMIC, DType, Padding
from circlepass.ir.copying import model_of
from circlepass.ops import Builder, ShapeError, commit_shapes, infer, partial_ints, settle_shapes
from tests.support import build, needs_shared, run, tensor, weights
from tests.support.models import graph_of, shared_paths
from tests.support.parity import random_inputs

IMAGE = (2, 6, 8, 4)
STRIDED = {"stride_h": 2, "stride_w": 3}
VALID = STRIDED | {"padding": Padding.VALID}


def one(kind, *constants, **options):
    return lambda op, x: op.node(kind, [x, *constants], options).outputs


def state(*shape):
    return replace(tensor(shape), is_variable=True)


def gates(features, cells):
    """The weights of one direction of an LSTM, without peepholes or projection."""
    matrices = [weights(cells, features)] * 4 + [weights(cells, cells)] * 4
    return [*matrices, None, None, None, *[weights(cells)] * 4, None, None]


def rnn(features, units):
    return [weights(units, features), weights(units, units), weights(units), state(2, units)]


def two_way_lstm(**options):
    states = [state(2, 5) for _ in range(4)]
    operands = [*gates(4, 5), *gates(4, 5), *states, *[None] * 9]
    return lambda op, x: op.node("BIDIRECTIONAL_SEQUENCE_LSTM", [x, *operands], options).outputs


CASES = [
    (IMAGE, one("CONV_2D", weights(5, 3, 3, 4), weights(5), **STRIDED)),
    (IMAGE, one("CONV_2D", weights(5, 2, 3, 4), weights(5), dilation_h_factor=3, **VALID)),
    (IMAGE, one("DEPTHWISE_CONV_2D", weights(1, 3, 3, 8), weights(8), **VALID)),
    (IMAGE, one("MAX_POOL_2D", filter_height=2, filter_width=4, **VALID)),
    ((1, 5, 6, 7, 2), one("CONV_3D", weights(2, 3, 1, 2, 4), weights(4), stride_d=2, **VALID)),
    (IMAGE, lambda op, x: op.TRANSPOSE_CONV([2, 12, 24, 5], weights(5, 3, 3, 4), x, **STRIDED)),
    (IMAGE, one("FULLY_CONNECTED", weights(5, 8), None)),
    (IMAGE, one("FULLY_CONNECTED", weights(5, 4), None, keep_num_dims=True)),
    (IMAGE, one("BATCH_MATMUL", weights(6, 5, 8), adj_x=True, adj_y=True)),
    (IMAGE, one("RESIZE_BILINEAR", [3, 5])),
    (IMAGE, one("SPACE_TO_DEPTH", block_size=2)),
    (IMAGE, one("DEPTH_TO_SPACE", block_size=2)),
    (IMAGE, one("SPACE_TO_BATCH_ND", [2, 3], [[0, 2], [1, 0]])),
    ((6, 3, 4, 2), one("BATCH_TO_SPACE_ND", [2, 3], [[0, 2], [1, 0]])),
    ((4, 3, 2), one("BATCH_TO_SPACE_ND", [2], [[1, 1]])),
    (IMAGE, one("RESHAPE", [4, -1])),
    (IMAGE, one("EXPAND_DIMS", -2)),
    ((1, 3, 1), one("SQUEEZE", squeeze_dims=(-1,))),
    (IMAGE, one("TRANSPOSE", [3, 0, -2, 1])),
    (IMAGE, lambda op, x: op.CONCATENATION(x, x, axis=-2)),
    (IMAGE, lambda op, x: op.PACK(x, x, values_count=2, axis=-1)),
    (IMAGE, one("UNPACK", num=2, axis=0)),
    (IMAGE, lambda op, x: op.node("SPLIT", [-2, x], {"num_splits": 4}).outputs),
    (IMAGE, one("SPLIT_V", [1, -1], 1, num_splits=2)),
    (IMAGE, one("SLICE", [0, 1, 2, 0], [1, -1, 3, -1])),
    (IMAGE, one("STRIDED_SLICE", [1, -1, 0], [2, 0, 99], [1, -2, 3], shrink_axis_mask=1)),
    (IMAGE, one("STRIDED_SLICE", [0, 0, 1], [0, 0, 3], [1] * 3, new_axis_mask=1, ellipsis_mask=2)),
    (IMAGE, one("MIRROR_PAD", [[0, 0], [1, 2], [3, 0], [0, 1]])),
    (IMAGE, one("TILE", [1, 2, 1, 3])),
    ((3, 1), one("BROADCAST_TO", [2, 3, 4])),
    (IMAGE, one("GATHER", [[0, 1, 2], [2, 1, 0]], axis=2, batch_dims=1)),
    (IMAGE, one("GATHER_ND", [[[0, 1]], [[1, 1]], [[1, 0]]])),
    (IMAGE, one("MEAN", [1, -1, 1])),
    (IMAGE, one("SUM", [0], keep_dims=True)),
    (IMAGE, one("ARG_MAX", -2, output_type=DType.INT64)),
    (IMAGE, one("TOPK_V2", 3)),
    ((3, 1, 4), one("GREATER", weights(2, 1))),
    ((2, 3), one("MATRIX_DIAG")),
    ((4, 3), one("SEGMENT_SUM", [0, 0, 1, 2])),
    ((4, 3), one("UNSORTED_SEGMENT_MAX", [1, 0, 1, 4], 6)),
    ((3, 4, 4), lambda op, x: op.REAL(op.RFFT2D(x, [4, 8]))),
    ((5,), one("UNIQUE", idx_out_type=DType.INT32)),
    ((5,), lambda op, x: op.WHERE(op.GREATER(x, 0))),
    ((5,), lambda op, x: op.ONE_HOT(op.CAST(x, out_data_type=DType.INT32), 4, 1.0, 0.0, axis=0)),
    (IMAGE, lambda op, x: op.BROADCAST_ARGS(op.SHAPE(x, out_type=DType.INT32), [1, 1])),
    (IMAGE, lambda op, x: op.FILL(op.MUL(op.SHAPE(x, out_type=DType.INT32), 2), 1.0)),
    ((1,), lambda op, x: op.RANGE(7, -3, -3)),
    ((1,), lambda op, x: op.RANGE(0.0, 0.7, 0.1)),
    ((2, 4), one("RNN", *rnn(4, 5))),
    ((2, 3, 4), one("UNIDIRECTIONAL_SEQUENCE_RNN", *rnn(4, 5))),
    ((2, 3, 4), one("BIDIRECTIONAL_SEQUENCE_RNN", *rnn(4, 5), *rnn(4, 6), None, None, None)),
    ((2, 4), one("LSTM", *gates(4, 5), state(2, 5), state(2, 5), cell_clip=0.0)),
    (
        (3, 2, 4),
        one(
            "UNIDIRECTIONAL_SEQUENCE_LSTM", *gates(4, 5), state(2, 5), state(2, 5), time_major=True
        ),
    ),
    ((2, 3, 4), two_way_lstm(time_major=False)),
    ((2, 3, 4), two_way_lstm(time_major=False, merge_outputs=True)),
    ((2, 4), one("SVDF", weights(6, 4), weights(6, 5), weights(3), state(2, 30), rank=2)),
]


@pytest.mark.parametrize(("shape", "body"), CASES)
def test_agrees_with_litert(shape, body):
    data = build(body, shape)
    results = run(data, random_inputs(data), xnnpack=False)
    graph = load(data).main
    assert all(value.static_shape is not None for value in graph.outputs) or (
        graph.nodes[-1].op in ("UNIQUE", "WHERE")
    )
    # Hide one size after the other: what is still inferred has to stay true.
    for hidden in range(len(shape) + 1):
        graph.inputs[0].shape = tuple(DYNAMIC if a == hidden else n for a, n in enumerate(shape))
        for node in graph.nodes:
            for value, inferred in zip(node.outputs, infer(node), strict=True):
                value.dtype, value.shape = inferred
        for value, result in zip(graph.outputs, results, strict=True):
            assert value.dtype.numpy == result.dtype
            assert all(a in (b, DYNAMIC) for a, b in zip(value.shape, result.shape, strict=True))


def test_circles_own_operators():
    op, clusters = Builder(), [[2, 3], [1, 4]]
    scales, codes = weights(10), np.zeros((10, 2), np.int32)
    assert op.BCQ_FULLY_CONNECTED(tensor((64, 5)), scales, codes, None, clusters).shape == (7, 5)
    assert op.BCQ_GATHER(scales, codes, [[0, 1, 2]], clusters, axis=0).shape == (1, 3, 64)
    assert op.BCQ_GATHER(scales, codes, [0], clusters, axis=1, input_hidden_size=50).shape == (7, 1)
    matrices = weights(9, 2), weights(9), weights(9, 3), weights(9)
    assert op.GRU(tensor((5, 1, 2)), *matrices, weights(1, 3)).shape == (1, 1, 3)


@pytest.mark.parametrize(
    "body",
    [
        one("ADD", weights(3)),
        one("RESHAPE", [5, 2]),
        one("TRANSPOSE", [0, 0]),
        one("MEAN", [2]),
        one("SQUEEZE", squeeze_dims=(0,)),
        one("FULLY_CONNECTED", weights(2, 3), None),
        one("CONV_2D", weights(1, 1, 1, 1), weights(1)),
        one("PAD"),
    ],
)
def test_what_does_not_fit_is_an_error(body):
    with pytest.raises(ShapeError):
        body(Builder(), tensor((2, 4)))


def test_shape_arithmetic_is_followed_as_far_as_it_is_known():
    op = Builder()
    sizes = op.SHAPE(tensor((-1, 3, 4)), out_type=DType.INT32)
    rest = op.REDUCE_PROD(op.SLICE(sizes, [1], [-1]), [0], keep_dims=True)
    assert partial_ints(op.CONCATENATION(op.GATHER(sizes, [0]), rest)) == (None, 12)


def test_stale_shapes_are_written_only_once_committed():
    graph = graph_of(lambda op, x: op.NEG(op.ABS(x)), (-1, 3))
    graph.outputs[0].shape = (1, 3)
    model = load(pack(model_of(graph, "circle")).to_bytes())
    settle_shapes(model.main)
    assert load(pack(model).to_bytes()).main.outputs[0].shape == (1, 3)
    commit_shapes(model.main)
    assert load(pack(model).to_bytes()).main.outputs[0].shape == (-1, 3)


def test_a_tensor_that_grows_in_a_loop_is_dynamic():
    body = graph_of(lambda op, x: op.CONCATENATION(x, op.NEG(x), axis=0), (1, 3))
    test = graph_of(lambda op, x: op.LESS(op.SUM(op.ABS(x), [0, 1]), 99), (1, 3))
    main = graph_of(
        lambda op, x: op.WHILE(x, like=x, cond_subgraph=test, body_subgraph=body), (1, 3)
    )
    settle_shapes(main)
    values = main.outputs[0], test.inputs[0], body.inputs[0], body.nodes[0].output
    assert {value.shape for value in values} == {(-1, 3)}


def test_branches_that_differ_give_a_dynamic_result():
    short, long = (graph_of(one("TILE", [count, 1]), (1, 3)) for count in (1, 2))

    def body(op, flag, x):
        return op.IF(flag, x, like=x, then_subgraph=short, else_subgraph=long)

    main = graph_of(body, tensor((1,), DType.BOOL), (1, 3))
    settle_shapes(main)
    assert (main.outputs[0].shape, short.inputs[0].shape) == ((-1, 3), (1, 3))


def test_symbols_follow_the_axes_that_pass_through_an_operator():
    op, x, other = Builder(), tensor((-1, -1, -1, 4)), tensor((-1, 1, 1, 4))
    symbols = Symbols()
    batch, height, width, _ = symbols.shape(x)
    padded = symbols.shape(op.PAD(x, [[0, 0], [1, 0], [0, 0], [0, 0]]))
    assert (padded[0], padded[2]) == (batch, width)
    assert height not in padded
    added = symbols.shape(op.ADD(x, other))
    assert added[1:] == (height, width, 4)
    assert added[0] not in (batch, symbols.shape(other)[0])


def test_symbols_tell_equal_sizes_from_unknown_ones():
    op, x, other = Builder(), tensor((-1, -1, 4)), tensor((-1, -1, 4))
    flat = op.RESHAPE(op.TANH(x), [-1, 2])
    sizes = op.SHAPE(x, out_type=DType.INT32)
    symbols = Symbols()
    batch, length, _ = symbols.shape(x)
    assert batch != length
    assert symbols.shape(flat) == (batch * length * 2, 2)
    assert symbols.shape(op.RESHAPE(flat, sizes)) == (batch, length, 4)
    assert symbols.shape(op.TRANSPOSE(x, [1, 0, 2])) == (length, batch, 4)
    assert batch not in symbols.shape(op.ADD(x, other))
    assert batch not in symbols.shape(op.FILL(op.MAXIMUM(sizes, 8), 0.0))


@needs_shared
@pytest.mark.parametrize("folder", ["luci/cases", "models/exporters"])
def test_static_shapes_of_real_files_are_confirmed(folder):
    for path in shared_paths(f"{folder}/*.*l*e"):
        graph = load(path.read_bytes()).main
        declared = {value: value.static_shape for value in graph.outputs}
        settle_shapes(graph)
        for value, shape in declared.items():
            assert not shape or not value.static_shape or value.shape == shape, path.name
