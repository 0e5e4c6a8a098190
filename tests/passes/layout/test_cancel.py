"""RESHAPEs and TRANSPOSEs that cancel across other operators, or are forwarded below them."""

import random
from collections import Counter

import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import Activation, DType
from circlepass.rewrite.registry import families, is_default
from circlepass.targets import named_target
from tests.support import (
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    ops_of,
    run_passes,
    tensor,
    weights,
)

RESHAPES, TRANSPOSES = "remove_unnecessary_reshape", "cancel_transposes"
NCHW, NHWC = [0, 3, 1, 2], [0, 2, 3, 1]
RELU = {"fused_activation_function": Activation.RELU}


def order_of(data):
    return [node.kind for node in load(data).nodes()]


def reshaped_around(middle):
    return lambda op, x: op.RESHAPE(middle(op, op.RESHAPE(x, [-1, 4])), [-1, 3, 4])


@pytest.mark.parametrize("batch", [2, -1])
@pytest.mark.parametrize(
    "middle",
    [
        lambda op, x: op.MUL(op.TANH(x), op.LOGISTIC(x)),
        lambda op, x: op.SUB(weights(1, 4), x, **RELU),
        lambda op, x: op.ADD(x, op.DEQUANTIZE(weights(4).astype(np.float16))),
        lambda op, x: op.SOFTMAX(x, beta=1.0),
        lambda op, x: op.SUB(x, op.MEAN(x, [-1], keep_dims=True)),
    ],
)
def test_reshapes_cancel(middle, batch):
    data = build(reshaped_around(middle), (batch, 3, 4))
    assert_fires(data, RESHAPES, dict(ops_of(data) - Counter(RESHAPE=2)))


@pytest.mark.parametrize(
    "middle",
    [
        lambda op, x: op.PAD(op.GELU(x), [[0, 0], [1, 2], [0, 0]]),
        lambda op, x: op.SLICE(x, [0, 1, 0], [-1, 2, 3]),
        lambda op, x: op.CONCATENATION(x, op.NEG(x), axis=-1),
        lambda op, x: op.TILE(x, [1, 2, 1]),
        lambda op, x: op.CUMSUM(x, 1),
    ],
)
def test_an_axis_of_size_one_comes_and_goes_around_any_axis(middle):
    def body(op, x):
        y = middle(op, op.RESHAPE(x, [-1, 3, 4]))
        return op.RESHAPE(y, [-1, 1, *y.shape[1:]])

    assert "RESHAPE" not in ops_of(assert_fires(build(body, (-1, 1, 3, 4)), RESHAPES))


def test_reshapes_cancel_with_several_dynamic_axes():
    def body(op, x):
        return op.RESHAPE(op.ABS(op.RESHAPE(x, [-1])), op.SHAPE(x, out_type=DType.INT32))

    assert_fires(build(body, (-1, -1)), RESHAPES, {"ABS": 1})


@pytest.mark.parametrize(
    "middle",
    [
        lambda op, x: op.ADD(x, weights(4)),
        lambda op, x: op.ADD(x, weights(3, 1)),
        lambda op, x: op.SOFTMAX(x, beta=1.0),
        lambda op, x: op.SUB(x, op.MEAN(x, [0], keep_dims=True)),
    ],
)
def test_axes_that_matter_keep_their_reshapes(middle):
    data = build(lambda op, x: op.RESHAPE(middle(op, op.RESHAPE(x, [3, 4])), [4, 3]), (4, 3))
    assert_stays(data, RESHAPES, SILENT)


def transposed_around(middle):
    def body(op, x):
        results = middle(op, op.TRANSPOSE(x, NCHW))
        return [
            op.TRANSPOSE(y, NHWC) for y in (results if isinstance(results, list) else [results])
        ]

    return body


def two_splits_on_one_axis(op, x):
    axis = op.constant(1)
    cuts = [op.node("SPLIT_V", [x, sizes, axis], {"num_splits": 2}) for sizes in ([1, 3], [2, 2])]
    return [piece for cut in cuts for piece in cut.outputs]


MIDDLES = [
    lambda op, x: op.SUB(weights(4, 1, 1), op.RELU(x), **RELU),
    lambda op, x: op.DIV(x, op.DEQUANTIZE(np.arange(1, 5, dtype=np.float16))),
    lambda op, x: op.PAD(x, [[0, 0], [0, 1], [2, 0], [1, 3]]),
    lambda op, x: op.MIRROR_PAD(x, np.array([[0, 0], [0, 0], [2, 0], [1, 1]], np.int64)),
    lambda op, x: op.CONCATENATION(x, op.NEG(x), weights(1, 2, 4, 4), axis=-3),
    lambda op, x: op.SLICE(x, [0, 1, 0, 2], [1, 2, -1, 1]),
    lambda op, x: op.MUL(x, op.LOGISTIC(op.MEAN(x, [2, -1], keep_dims=True))),
    lambda op, x: op.node("SPLIT", [-1, x], {"num_splits": 2}).outputs,
    two_splits_on_one_axis,
    lambda op, x: op.TILE(x, [1, 2, 1, 3]),
    lambda op, x: op.CUMSUM(x, -3, exclusive=True),
]


@pytest.mark.parametrize("middle", MIDDLES)
def test_transposes_cancel(middle):
    data = build(transposed_around(middle), (1, 4, 4, 4))
    assert "TRANSPOSE" not in ops_of(assert_fires(data, TRANSPOSES))


def test_a_residual_stream_changes_layout_as_a_whole():
    def body(op, x):
        stream = op.TRANSPOSE(x, NCHW)
        for _ in range(20):
            inner = op.TRANSPOSE(stream, NHWC)
            pooled = op.MAX_POOL_2D(inner, filter_height=2, filter_width=2, stride_h=1, stride_w=1)
            stream = op.TANH(op.SUB(stream, op.TRANSPOSE(pooled, NCHW)))
        return op.TRANSPOSE(stream, NHWC)

    after = assert_fires(build(body, (-1, 3, 4, 5)), [TRANSPOSES, "remove_redundant_transpose"])
    assert "TRANSPOSE" not in ops_of(after)


def test_quantize_keeps_the_order_of_its_elements():
    body = transposed_around(lambda op, x: op.QUANTIZE(x, like=tensor(x.shape, DType.UINT8, 0.2)))
    assert_stays(
        build(body, tensor((1, 3, 5, 7), DType.UINT8, 0.1)), TRANSPOSES, "QUANTIZE cannot change"
    )


@pytest.mark.parametrize(
    ("middle", "because"),
    [
        (lambda op, x: op.SOFTMAX(x, beta=1.0), "SOFTMAX cannot change"),
        (lambda op, x: op.PRELU(x, weights(4)), SILENT),
        (lambda op, x: op.REVERSE_V2(x, [1, 2]), SILENT),
    ],
)
def test_operators_that_need_their_layout_keep_it(middle, because):
    assert_stays(build(transposed_around(middle), (1, 4, 4, 4)), TRANSPOSES, because)


@pytest.mark.parametrize(
    "drop", [lambda op, x: op.UNPACK(x, num=1), lambda op, x: op.ARG_MAX(x, 0)]
)
def test_an_operator_that_drops_an_axis_keeps_its_layout(drop):
    def body(op, x):
        return op.RESHAPE(drop(op, op.RESHAPE(x, [1, 3, 4])), [3, 1, 4])

    assert_stays(build(body, (3, 1, 4)), RESHAPES, SILENT)


def test_an_inner_output_keeps_its_layout():
    def body(op, x):
        inner = op.ABS(op.TRANSPOSE(x, NCHW))
        return inner, op.TRANSPOSE(op.NEG(inner), NHWC)

    left = {"ABS": 1, "NEG": 1, "TRANSPOSE": 1}
    assert_fires(build(body, (1, 2, 3, 4)), TRANSPOSES, left, target="litert")


def test_two_small_transposes_are_not_traded_for_a_large_one():
    def body(op, x, y):
        return op.ADD(op.TRANSPOSE(x, [0, 2, 1]), op.TRANSPOSE(y, [0, 2, 1]))

    assert_stays(build(body, (1, 4, 5), (1, 4, 5)), RESHAPES, SILENT)
    assert_fires(build(body, (1, 4, 5), (1, 4, 5)), TRANSPOSES, {"ADD": 1, "TRANSPOSE": 1})
    assert_stays(build(body, (1, 4, 5), (9, 1, 5)), TRANSPOSES, SILENT)


@pytest.mark.parametrize(
    ("name", "mover"),
    [
        ("forward_reshape_to_unaryop", lambda op, x: op.RESHAPE(x, [4, 3, 2])),
        ("forward_transpose_op", lambda op, x: op.TRANSPOSE(x, [2, 1, 0])),
    ],
)
class TestForward:
    @pytest.mark.parametrize(
        "step",
        [
            lambda op, x: op.ABS(x),
            lambda op, x: op.DIV(weights(1, 1, 1), x, **RELU),
            lambda op, x: op.MUL(x, weights(4, 3, 2)),
        ],
    )
    def test_moves_only_on_request(self, name, mover, step):
        data = build(lambda op, x: step(op, mover(op, x)), (2, 3, 4))
        assert order_of(assert_fires(data, name)) == order_of(data)[::-1]
        assert_stays(data, None, SILENT)

    def test_takes_the_quantization_of_the_result(self, name, mover):
        def body(op, x):
            return op.LOGISTIC(mover(op, x), like=tensor((4, 3, 2), DType.INT8, 1 / 256, -128))

        after = assert_fires(build(body, tensor((2, 3, 4), DType.INT8, 0.1)), name)
        moved = list(load(after).nodes())[-1]
        assert moved.inputs[0].quantization == moved.output.quantization

    def test_keeps_a_rank_that_a_constant_adds(self, name, mover):
        data = build(lambda op, x: op.MUL(mover(op, x), weights(1, 1, 1, 1)), (2, 3, 4))
        assert_same_values(data, run_passes(data, name)[0])

    def test_never_doubles_a_shared_one(self, name, mover):
        data = build(lambda op, x: (op.ABS(y := mover(op, x)), op.NEG(y)), (2, 3, 4))
        assert_stays(data, name, "used elsewhere")


def test_reshape_moves_below_a_mean():
    data = build(lambda op, x: op.MEAN(op.RESHAPE(x, [1, -1, 5]), [-1], keep_dims=True), (3, 4, 5))
    assert order_of(assert_fires(data, "forward_reshape_to_unaryop")) == ["MEAN", "RESHAPE"]


def random_graph(rng):
    shapes = [[2, 2, 2, 2], [2, 2, 4], [4, 4], [1, 4, 2, 2], [4, 1, 4], [1, 1, 4, 4], [16]]

    def step(op, x, values):
        rank, kind = x.rank, rng.randrange(17)
        axis = rng.randrange(-rank, rank)
        if kind < 2:
            return op.RESHAPE(x, rng.choice(shapes) if x.size == 16 else [1, -1])
        if kind < 5:
            back = [NCHW, NHWC] * (rank == 4)
            return op.TRANSPOSE(x, rng.choice([*back, rng.sample(range(rank), rank)]))
        if kind == 5:
            return op.TANH(x)
        if kind == 6:
            shape = [rng.choice([1, size]) for size in x.shape[rng.randrange(rank) :]]
            return op.SUB(weights(*shape), x)
        if kind == 7:
            return op.MEAN(x, [axis], keep_dims=rank == 1 or rng.random() < 0.7)
        if kind == 8:
            return op.SOFTMAX(x, beta=1.0)
        if kind == 9:
            return op.FULLY_CONNECTED(x, weights(x.shape[-1], x.shape[-1]), None)
        if kind == 10:
            return op.PAD(x, [[rng.choice([0, 0, 1]), 0] for _ in range(rank)])
        if kind == 11:
            return op.CONCATENATION(
                x, rng.choice([v for v in values if v.shape == x.shape]), axis=axis
            )
        if kind == 12:
            longer = [size for size in x.shape if size > 1] or [1]
            return op.RESHAPE(x, [1] * (len(longer) < 4 and rng.random() < 0.5) + longer)
        if kind == 13:
            return op.TILE(x, [rng.choice([1, 1, 2]) for _ in range(rank)])
        if kind == 14:
            return op.CUMSUM(x, axis, reverse=rng.random() < 0.5)
        fitting = [
            v
            for v in values
            if all(a in (1, b) for a, b in zip(v.shape[::-1], x.shape[::-1], strict=False))
        ]
        return op.ADD(x, rng.choice(fitting))

    def body(op, *values):
        values = list(values)
        for _ in range(rng.randint(3, 12)):
            values.append(step(op, rng.choice(values[-2:]), values))
        read = {value for node in op.nodes for value in node.inputs}
        return [value for value in values[2:] if value not in read or rng.random() < 0.1]

    return build(body, *[rng.choice(shapes)] * 2)


@pytest.mark.sweep
def test_random_graphs_keep_their_values(count=300):
    family = [each for each in families()["layout"] if not each.changes_interface]
    default = [each for each in family if is_default(each, named_target("litert"))]
    fired = Counter()
    for seed in range(count):
        data = random_graph(random.Random(seed))
        passes = default if seed % 2 else family
        after, outcome = run_passes(data, passes)
        fired.update(each.pass_name for each in outcome.rewrites)
        assert_same_values(data, after, tolerance=1e-4)
        if passes is default:
            assert ops_of(after).total() <= ops_of(data).total(), seed
            assert run_passes(after, passes)[0] == after, seed
    assert min(fired[name] for name in (RESHAPES, TRANSPOSES, "forward_transpose_op")) > 3
