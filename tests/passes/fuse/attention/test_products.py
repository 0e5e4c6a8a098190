import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DType
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, tensor, weights
from tests.support.parity import random_inputs
from tests.support.runtimes import run_all

PASS, GROUPED = "simplify_batch_matmul", "remove_repeated_kv_heads"
SQUARE, SWAP = (2, 3, 4, 4), [0, 1, 3, 2]


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize("adj_x", [False, True])
@pytest.mark.parametrize("adj_y", [False, True])
@pytest.mark.parametrize("place", ["left", "right", "result"])
def test_a_swap_of_the_matrix_axes_becomes_an_option(place, adj_x, adj_y, format):
    def body(op, a, b):
        def at(wanted, x):
            return op.TRANSPOSE(x, SWAP) if place == wanted else x

        return at(
            "result", op.BATCH_MATMUL(at("left", a), at("right", b), adj_x=adj_x, adj_y=adj_y)
        )

    assert_fires(build(body, SQUARE, SQUARE, format=format), PASS, {"BATCH_MATMUL": 1})


def test_a_transpose_that_is_there_anyway_takes_over_the_adjoint():
    def body(op, a, b):
        return op.BATCH_MATMUL(op.TRANSPOSE(a, [0, -2, 1, -1]), b, adj_x=True)

    after = assert_fires(build(body, (2, 4, 3, 5), SQUARE), PASS)
    assert [node.option("adj_x") for node in load(after).nodes()] == [False, False]


def test_dynamic_keys_need_no_transpose():
    data = build(lambda op, q, k: op.BATCH_MATMUL(q, op.TRANSPOSE(k, SWAP)), *[(-1, 2, -1, 4)] * 2)
    assert_fires(data, PASS, {"BATCH_MATMUL": 1})


def test_keras_scores_of_keys_by_queries_are_computed_the_right_way_round():
    def body(op, q, k):
        scores = op.BATCH_MATMUL(op.TRANSPOSE(k, [0, 2, 1, 3]), op.TRANSPOSE(q, [0, 2, 3, 1]))
        return op.TRANSPOSE(op.ADD(weights(5, 6), scores), SWAP)

    data = build(body, (1, 6, 2, 4), (1, 5, 2, 4))
    after = assert_fires(data, PASS, {"TRANSPOSE": 2, "BATCH_MATMUL": 1, "ADD": 1})
    assert not any(node.option("adj_x") for node in load(after).nodes())


@pytest.mark.parametrize("batch", [1, 2])
def test_flattened_batches_come_back_around_a_softmax(batch):
    def body(op, q, k, v):
        q, k, v = (op.RESHAPE(each, [-1, 5, 4]) for each in (q, k, v))
        shares = op.SOFTMAX(op.BATCH_MATMUL(q, k, adj_y=True), beta=1.0)
        return op.RESHAPE(op.BATCH_MATMUL(shares, v), [batch, 3, 5, 4])

    assert_fires(build(body, *[(batch, 3, 5, 4)] * 3), PASS, {"BATCH_MATMUL": 2, "SOFTMAX": 1})


def test_a_mask_that_restores_the_rank_needs_no_reshape():
    def body(op, a, b, mask):
        return op.ADD(op.BATCH_MATMUL(*(op.RESHAPE(x, [3, 4, 4]) for x in (a, b))), mask)

    data = build(body, (1, 3, 4, 4), (1, 3, 4, 4), (1, 1, 1, 4))
    assert_fires(data, PASS, {"BATCH_MATMUL": 1, "ADD": 1})


@pytest.mark.parametrize(
    "body",
    [
        lambda op, a, b: op.BATCH_MATMUL(
            op.TRANSPOSE(a, [1, 0, 2, 3]), op.TRANSPOSE(b, [1, 0, 3, 2])
        ),
        lambda op, a, b: op.BATCH_MATMUL(t := op.TRANSPOSE(a, SWAP), t),
        lambda op, a, b: op.TRANSPOSE(op.BATCH_MATMUL(a, weights(*SQUARE)), SWAP),
        lambda op, a, b: op.BATCH_MATMUL(op.RESHAPE(a, [6, 2, 8]), op.RESHAPE(b, [6, 8, 2])),
        lambda op, a, b: op.BATCH_MATMUL(op.RESHAPE(a, [6, 1, 4, 4]), op.RESHAPE(b, [1, 6, 4, 4])),
        lambda op, a, b: op.RESHAPE(op.SOFTMAX(op.RESHAPE(a, [6, 16]), beta=1.0), SQUARE),
    ],
)
def test_copies_that_matter_stay(body):
    assert_stays(build(body, SQUARE, SQUARE), PASS, SILENT)


@pytest.mark.parametrize(
    "body",
    [
        lambda op, a, b: [op.BATCH_MATMUL(a, t := op.TRANSPOSE(b, SWAP)), t],
        lambda op, a, b: [op.TRANSPOSE(p := op.BATCH_MATMUL(a, b), SWAP), p],
    ],
)
def test_a_value_that_is_needed_anyway_stays(body):
    assert_stays(build(body, SQUARE, SQUARE), PASS, "also a graph output")


REPEATS = {
    "broadcast": lambda op, x, shape: op.BROADCAST_TO(x, shape),
    "tile": lambda op, x, shape: op.TILE(x, np.int32(shape) // np.int32(x.shape)),
    "ones": lambda op, x, shape: op.MUL(np.ones(shape, np.float32), x),
}


@pytest.mark.parametrize("repeat", REPEATS)
@pytest.mark.parametrize("adj_y", [False, True])
@pytest.mark.parametrize("batch", [1, 2])
def test_grouped_heads_share_their_keys(repeat, adj_y, batch):
    def body(op, q, k):
        copies = REPEATS[repeat](op, op.RESHAPE(k, [batch, 2, 1, 4, 4]), [batch, 2, 3, 4, 4])
        return op.BATCH_MATMUL(q, op.RESHAPE(copies, [batch, 6, 4, 4]), adj_y=adj_y)

    data = build(body, (batch, 6, 5, 4), (batch, 2, 4, 4))
    assert ops_of(assert_fires(data, GROUPED)) == {"RESHAPE": 2, "BATCH_MATMUL": 1}


@pytest.mark.parametrize(
    ("narrow", "wide", "adj_x", "because"),
    [
        ([1, 1, 2, 4, 4], [1, 3, 2, 4, 4], False, "side by side"),
        ([1, 2, 4, 1, 4], [1, 2, 4, 3, 4], False, "side by side"),
        ([1, 2, 1, 4, 4], [1, 2, 3, 4, 4], True, "transposed"),
    ],
)
def test_other_repeats_stay(narrow, wide, adj_x, because):
    def body(op, q, k):
        copies = op.BROADCAST_TO(op.RESHAPE(k, narrow), wide)
        return op.BATCH_MATMUL(q, op.RESHAPE(copies, [1, 6, 4, 4]), adj_x=adj_x)

    assert_stays(build(body, (1, 6, 4, 4), (1, 2, 4, 4)), GROUPED, because)


def test_heads_of_dynamic_length_keep_their_copies():
    def body(op, q, k):
        return op.BATCH_MATMUL(q, op.TILE(k, [1, 3, 1, 1]), adj_y=True)

    assert_stays(build(body, (2, 3, 5, 4), (2, 1, -1, 4)), GROUPED, "fixed sizes")


def test_a_large_left_operand_does_not_become_the_one_that_is_packed():
    data = build(lambda op, a, b: op.TRANSPOSE(op.BATCH_MATMUL(a, b), [1, 0]), (32, 32), (32, 2))
    assert_stays(data, PASS, SILENT)


def codes(shape, scale=0.03, zero_point=-9):
    return tensor(shape, DType.INT8, scale, zero_point)


@pytest.mark.parametrize("runtime", ["micro", "2.14"])
def test_swaps_of_integer_matrices_become_options(runtime):
    def body(op, a, b):
        swapped = (op.TRANSPOSE(each, SWAP) for each in (a, b))
        return op.BATCH_MATMUL(*swapped, like=codes((2, 3, 5, 6), 0.2, 4))

    data = build(body, codes((2, 3, 4, 5)), codes((2, 3, 6, 4), 0.02, 30))
    after = assert_fires(data, PASS, {"BATCH_MATMUL": 1})
    old, new = run_all(runtime, [(each, random_inputs(data)) for each in (data, after)])
    np.testing.assert_array_equal(new[0], old[0])


def flattened_attention(op, a, b, relabels=False):
    flat, left = (6, 4, 4), codes((6, 4, 4), 0.06 if relabels else 0.03)
    scores = op.BATCH_MATMUL(
        op.RESHAPE(a, flat, like=left), op.RESHAPE(b, flat), like=codes(flat, 0.2)
    )
    return op.RESHAPE(op.SOFTMAX(scores, beta=1.0, like=codes(flat, 2**-8, -128)), SQUARE)


def test_integer_attention_keeps_its_batch_axes():
    data = build(flattened_attention, codes(SQUARE), codes(SQUARE))
    assert_fires(data, PASS, {"BATCH_MATMUL": 1, "SOFTMAX": 1})


def test_a_view_that_gives_codes_another_scale_stays():
    data = build(lambda op, a, b: flattened_attention(op, a, b, True), codes(SQUARE), codes(SQUARE))
    assert_stays(data, PASS, SILENT)
