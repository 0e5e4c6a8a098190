"""The evaluator against LiteRT: every operator that it knows, on the same operands."""

import numpy as np
import pytest

from circlepass.formats import pack
from circlepass.ir import Activation, DType, Padding, Value
from circlepass.ir.copying import model_of
from circlepass.ops import BINARY, COMPARISONS, EVALUABLE, REDUCTIONS, UNARY, evaluate
from tests.support import run, weights
from tests.support.models import graph_of


def ints(*numbers, dtype=np.int32):
    return np.array(numbers, dtype)


def case(op, *operands, **options):
    return pytest.param(op, operands, options, id=op)


X, ROW, IMAGE = weights(2, 3, 4), weights(4), weights(1, 6, 7, 2)
POSITIVE, FLAGS = np.abs(X) + 0.5, X > 0
A, B = ints(8, -8, 7, -7, 0, 6), ints(-3, 3, -2, 2, 5, 3)
ZERO, ONE = np.int32(0), np.int32(1)
LOGIC = {"LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR"}
ROOTS = {"LOG", "RSQRT", "SQRT"}
ON_INTEGERS = "ADD DIV FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM MUL SQUARED_DIFFERENCE SUB LESS EQUAL"
WINDOWS = [
    {"padding": padding, "stride_h": h, "stride_w": w, "dilation_w_factor": dilation}
    for padding in Padding
    for h, w, dilation in [(1, 1, 1), (2, 3, 1), (1, 1, 3)]
]

CASES = [
    *(case(op, POSITIVE if op in ROOTS else 4 * X) for op in sorted(UNARY - LOGIC)),
    *(case(op, POSITIVE, ROW) for op in sorted((BINARY | COMPARISONS) - LOGIC - {"ATAN2"})),
    *(case(op, A, B) for op in ON_INTEGERS.split()),
    *(case(op, FLAGS, ROW > 0) for op in ("LOGICAL_AND", "LOGICAL_OR")),
    *(
        case(op, FLAGS if op[-3:] in ("ALL", "ANY") else X, ints(-1, 0, 2), keep_dims=keep)
        for op in sorted(REDUCTIONS)
        for keep in (False, True)
    ),
    *(case("CONV_2D", IMAGE, weights(3, 2, 3, 2), weights(3), **each) for each in WINDOWS),
    *(
        case("DEPTHWISE_CONV_2D", IMAGE, weights(1, 3, 2, 4), ROW, depth_multiplier=2, **each)
        for each in WINDOWS
    ),
    *(case("CUMSUM", X, ONE, exclusive=e, reverse=r) for e in (False, True) for r in (False, True)),
    *(case("CAST", 9 * X, out_data_type=each) for each in (DType.INT32, DType.BOOL, DType.INT64)),
    *(case(op, X, -ONE, output_type=DType.INT64) for op in ("ARG_MAX", "ARG_MIN")),
    *(case("MIRROR_PAD", X, ints([0, 0], [2, 1], [1, 3]), mode=mode) for mode in (0, 1)),
    case("ADD", A, B, fused_activation_function=Activation.RELU),
    case("ADD", ints(2**53 + 1, dtype=np.int64), ints(2, dtype=np.int64)),
    case("ADD_N", X, POSITIVE, X),
    case("ATAN2", X, POSITIVE),
    case("BATCH_MATMUL", X, weights(5, 3), adj_x=True, adj_y=True),
    case("BROADCAST_TO", ROW, ints(3, 4)),
    case("CAST", ints(2**32 + 5, -3, dtype=np.int64), out_data_type=DType.INT32),
    case("CAST", FLAGS, out_data_type=DType.FLOAT32),
    case("CONCATENATION", X, POSITIVE, axis=-2),
    case("DEQUANTIZE", X.astype(np.float16)),
    case("DILATE", X, ints(1, 3, 2), np.float32(-1)),
    case("EMBEDDING_LOOKUP", ints(1, 0, 1), X),
    case("EXPAND_DIMS", X, -ONE),
    case("FILL", ints(2, 3), np.float32(-np.inf)),
    case("FLOOR_DIV", np.float32([1, -1, 7.5]), np.float32([0.1, 0.1, -2])),
    case("FLOOR_MOD", 5 * X, ROW),
    case("FULLY_CONNECTED", X, weights(5, 4), weights(5), keep_num_dims=True),
    case("FULLY_CONNECTED", X, weights(5, 6), None, fused_activation_function=Activation.RELU6),
    case("GATHER", X, ints([2, 0], [1, 1]), axis=-2),
    case("GATHER", X, ints([3, 0], [1, 2]), axis=2, batch_dims=1),
    case("GATHER", A, ONE),
    case("GATHER_ND", X, ints([1, 2], [0, 1])),
    case("GELU", X, approximate=True),
    case("LEAKY_RELU", X, alpha=0.25),
    case("LOGICAL_NOT", FLAGS),
    case("LOG_SOFTMAX", X),
    case("LOG_SOFTMAX", np.float32([[1000, 999, -1000], [-500, -500, -501]])),
    case("MUL", X, ROW, fused_activation_function=Activation.RELU_N1_TO_1),
    case("ONE_HOT", ints([0, 2], [-1, 3]), np.int32(3), np.float32(2), np.float32(-1), axis=1),
    case("PACK", X, POSITIVE, axis=-1, values_count=2),
    case("PAD", X, ints([0, 1], [2, 0], [1, 1])),
    case("PADV2", X, ints([0, 1], [2, 0], [1, 1]), np.float32(7)),
    case("POW", B, ints(2)),
    case("PRELU", X, ROW),
    case("RANGE", np.int32(9), np.int32(-2), np.int32(-3)),
    case("RANGE", np.float32(0.5), np.float32(3), np.float32(0.1)),
    case("REDUCE_PROD", B, ints(0)),
    case("RESHAPE", X, ints(-1, 6)),
    case("REVERSE_V2", X, ints(1)),
    case("ROUND", np.float32([0.5, 1.5, 2.5, -0.5, -1.5])),
    case("SELECT", np.array([True, False]), X[:, :2, :2], POSITIVE[:, :2, :2]),
    case("SELECT_V2", ROW > 0, X, np.float32(-np.inf)),
    case("SLICE", X, ints(1, 0, 1), ints(1, -1, 2)),
    case("SCATTER_ND", ints([2], [0]), ints([5, 6], [7, 8]), ints(3, 2)),
    case("SOFTMAX", X, beta=0.5),
    case("SPARSE_TO_DENSE", ints([0, 1], [2, 2]), ints(3, 4), ints(5, 6), -ONE),
    case("SPARSE_TO_DENSE", ints(0, 2), ints(4), np.int32(5), ZERO),
    case("SPLIT", -ONE, X, num_splits=2),
    case("SPLIT_V", X, ints(1, -1), np.int32(2), num_splits=2),
    case("SQUEEZE", IMAGE),
    case("STRIDED_SLICE", X, ints(1, 9, -9), ints(0, 0, 3), ints(1, -1, 2), shrink_axis_mask=1),
    case("STRIDED_SLICE", X, ints(1, 1), ints(1, 1), ints(-1, 1), begin_mask=2, end_mask=1),
    case(
        "STRIDED_SLICE",
        X,
        ints(0, 0, 1),
        ints(0, 0, 3),
        ints(1, 1, 1),
        ellipsis_mask=1,
        new_axis_mask=2,
    ),
    case("SUM", A, ints(0)),
    case("TILE", X, ints(1, 2, 3)),
    case("TRANSPOSE", X, ints(1, 2, 0)),
    case("UNPACK", X, axis=1, num=3),
    case("ZEROS_LIKE", X),
]


def graph_for(op, operands, options):
    return graph_of(lambda builder: builder.node(op, operands, options).outputs)


@pytest.mark.parametrize(("op", "operands", "options"), CASES)
def test_it_agrees_with_litert(op, operands, options):
    graph = graph_for(op, operands, options)
    results = evaluate(graph.nodes[0], [value.array for value in graph.nodes[0].inputs])
    expected = run(pack(model_of(graph)).to_bytes(), [], xnnpack=False)
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol=2e-6, atol=2e-6)
        else:
            np.testing.assert_array_equal(result, wanted)


def test_every_kernel_has_a_case():
    tested_by_their_passes = {"CUSTOM:AddV2", "DENSIFY"}
    assert {each.values[0] for each in CASES} == EVALUABLE - tested_by_their_passes


@pytest.mark.parametrize(
    ("op", "operands", "options"),
    [
        case("ADD", ints(2**31 - 1), ints(1)),
        case("ADD", X, ROW, fused_activation_function=Activation.TANH),
        case("BROADCAST_TO", ROW, ints(2**30, 2**30, 4)),
        case("CAST", np.float32([3e9]), out_data_type=DType.INT32),
        case("CAST", np.float32([np.nan]), out_data_type=DType.INT32),
        case("DIV", A, 0 * B),
        case("DIV", ints(-(2**31)), ints(-1)),
        case("FILL", ints(2**20, 2**20), np.float32(1)),
        case("FLOOR_MOD", A, 0 * B),
        case("GATHER", A, ints(-1)),
        case("GATHER", A, ints(6)),
        case("LOG", X),
        case("MEAN", A, ints(0)),
        case("MUL", np.float32([3e38]), np.float32([2])),
        case("POW", B, ints(-1)),
        case("RANGE", ZERO, np.int32(2**31 - 1), ONE),
        case("REDUCE_PROD", ints(2**20, 2**20), ints(0)),
        case("SPARSE_TO_DENSE", ints(4), ints(4), ONE, ZERO),
        case("STRIDED_SLICE", ROW, ints(0, 1), ints(0, 3), ints(1, 1), ellipsis_mask=1),
    ],
)
def test_what_fails_or_varies_in_the_runtime_or_is_huge_is_refused(op, operands, options):
    (node,) = graph_for(op, operands, options).nodes
    assert evaluate(node, [value.array for value in node.inputs]) is None


def test_a_small_declared_shape_does_not_hide_a_huge_result():
    (node,) = graph_for("TILE", (ROW, ints(2**30)), {}).nodes
    node.outputs = [Value(DType.FLOAT32, (4,))]
    assert evaluate(node, [ROW, ints(2**30)]) is None
