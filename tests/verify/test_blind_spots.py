"""Faults that show only in one channel or on rare values, and rounding that looks like a fault."""

import numpy as np
import pytest

from circlepass import MismatchError, assert_parity
from circlepass.ir import DType
from circlepass.ir.change import Change
from circlepass.runtime.child import Child
from circlepass.runtime.sampling import sample
from circlepass.verify.metrics.closeness import is_biased
from circlepass.verify.regions.judge import Judge
from tests.support import build, tensor, weights
from tests.support.command import refusal
from tests.support.models import graph_of, shared_paths

ROWS, IDS = (4, 64), tensor([1, 4], DType.INT32)


@pytest.fixture(scope="module")
def judged():
    """The finding on a rewrite of `body(..., False)` to `body(..., True)`."""
    with Child() as child:

        def judge(body, *inputs):
            def both(op, *values):
                old, count = body(op, *values, False), len(op.nodes)
                new = body(op, *values, True)
                changes.append(Change(op.nodes[:count], [old], op.nodes[count:], [new]))
                return old, new

            changes = []
            graph_of(both, *inputs)
            return Judge(child, "tflite", lambda _: None)(changes[0])

        yield judge


def scores_beside_boxes(op, x, wrong, axis=-1):
    scores = op.LOGISTIC(op.ADD(op.MEAN(x, [axis], keep_dims=True), 0.002 * wrong))
    return op.CONCATENATION(op.MUL(op.LOGISTIC(x), 1e5), scores, axis=axis)


def scores_in_the_first_axis(op, x, wrong):
    return scores_beside_boxes(op, x, wrong, 0)


def large_threshold(op, x, wrong):
    return op.MINIMUM(x, 4e20 if wrong else 8e20)


def threshold_behind_a_factor(op, x, wrong):
    return op.MAXIMUM(op.MUL(op.ADD(x, 3), 1e-6), -5000 - 50 * wrong)


def threshold_behind_a_layer(op, x, wrong):
    return op.MINIMUM(op.FULLY_CONNECTED(x, weights(8, 64), None), 60_000 + 5000 * wrong)


def at_the_threshold(op, x, wrong):
    return op.call("GREATER_EQUAL" if wrong else "GREATER", x, 0.37)


def at_the_threshold_in_the_column_that_counts(op, x, wrong):
    x = op.SELECT_V2(op.EQUAL(x, 0.375), 0.0, x) if wrong else x
    return op.SLICE(op.SUB(x, weights(64)), [0, 9], [1, 1])


def threshold_in_a_loop(op, x, wrong):
    more = graph_of(lambda op, turn, _: op.LESS(turn, 3), tensor([], DType.INT32), ROWS)
    body = graph_of(
        lambda op, turn, x: (op.ADD(turn, 1), op.MINIMUM(x, 8000 - 1000 * wrong)),
        tensor([], DType.INT32),
        ROWS,
    )
    options = {"cond_subgraph": more, "body_subgraph": body}
    return op.node("WHILE", [np.int32(0), x], options, like=[tensor([], DType.INT32), x]).outputs[1]


def ties(op, x, wrong):
    return op.call("LESS_EQUAL" if wrong else "LESS", x, op.REVERSE_V2(x, [1]))


def row_of_zeros(op, x, wrong):
    size = op.SUM(op.ABS(x), [1], keep_dims=True)
    return op.DIV(x, size if wrong else op.MAXIMUM(size, 1e-12))


def variance_in_one_pass(op, x, wrong):
    x = op.RESHAPE(x, [1, -1])
    mean = op.MEAN(x, [1], keep_dims=True)
    if wrong:
        variance = op.SUB(op.MEAN(op.SQUARE(x), [1], keep_dims=True), op.SQUARE(mean))
    else:
        variance = op.MEAN(op.SQUARED_DIFFERENCE(x, mean), [1], keep_dims=True)
    return op.MUL(op.SUB(x, mean), op.RSQRT(op.ADD(variance, 1e-5)))


def differences_merged(op, x, wrong):
    steps, mix = np.diff(np.eye(64, dtype="f"), axis=0), weights(8, 63)
    if wrong:
        return op.FULLY_CONNECTED(x, mix @ steps, None)
    return op.FULLY_CONNECTED(op.FULLY_CONNECTED(x, steps, None), mix, None)


def centre_distributed(op, x, wrong):
    return op.SUB(op.MUL(x, 0.3), 0.3 * 101_325) if wrong else op.MUL(op.SUB(x, 101_325), 0.3)


@pytest.mark.parametrize(
    "body",
    [
        scores_beside_boxes,
        scores_in_the_first_axis,
        large_threshold,
        threshold_behind_a_factor,
        threshold_behind_a_layer,
        at_the_threshold,
        at_the_threshold_in_the_column_that_counts,
        threshold_in_a_loop,
        ties,
        row_of_zeros,
        variance_in_one_pass,
        differences_merged,
        centre_distributed,
    ],
)
def test_a_fault_on_rare_floats_is_found(judged, body):
    assert judged(body, ROWS).fault
    assert judged(lambda op, x, _: body(op, x, False), ROWS).is_right


def integer_threshold(op, x, wrong):
    return op.EQUAL(op.ADD(x, 7), 50_256 + wrong)


def negative_integers(op, x, wrong):
    return op.call("DIV" if wrong else "FLOOR_DIV", x, 2)


def huge_integers(op, x, wrong):
    return op.CAST(op.CAST(x, like=tensor(x.shape)), like=x) if wrong else op.NEG(op.NEG(x))


def negative_index(op, x, wrong):
    wrapped = op.SELECT_V2(op.LESS(x, 0), op.ADD(x, 20), x)
    return op.GATHER(weights(20, 4), op.MAXIMUM(x, 0) if wrong else wrapped)


def two_rows_of_a_table(op, x, wrong):
    table = weights(30_000, 4)
    table[[777, 20_001]] = table[[20_001, 777] if wrong else [777, 20_001]]
    return op.RESHAPE(op.GATHER(table, op.ADD(x, 2)), [16])


def one_row_of_a_scaled_table(op, x, wrong):
    table = weights(30_000, 4)
    if not wrong:
        return op.MUL(op.GATHER(table, x), 3)
    table[12_345] = 0
    return op.GATHER(3 * table, x)


@pytest.mark.parametrize(
    "body",
    [
        integer_threshold,
        negative_integers,
        huge_integers,
        negative_index,
        two_rows_of_a_table,
        one_row_of_a_scaled_table,
    ],
)
def test_a_fault_on_rare_integers_is_found(judged, body):
    assert judged(body, IDS).fault
    assert judged(lambda op, x, _: body(op, x, False), IDS).is_right


def root_at_its_pole(op, x, other):
    return op.DIV(1, op.SQRT(op.RELU(x))) if other else op.POW(op.RELU(x), -0.5)


def chaos(op, x, other):
    """Each layer magnifies rounding, until nothing else is left."""
    for seed in range(16):
        kernel = 0.5 * weights(64, 64, seed=seed)
        if other and not seed:
            x, kernel = op.REVERSE_V2(x, [1]), kernel[:, ::-1]
        x = op.SIN(op.FULLY_CONNECTED(x, kernel, weights(64)))
    return x


def long_sum_in_another_order(op, x, other):
    x = op.ADD(op.TILE(x, [512, 1]), 0.7)
    rows = x if other else op.TRANSPOSE(x, [1, 0])
    centred = op.SUB(x, op.MEAN(rows, [0 if other else 1]))
    return op.MUL(centred, op.RSQRT(op.ADD(op.MEAN(op.SQUARE(centred), [0]), 1e-5)))


def factors_before_a_step(op, x, other):
    return op.FLOOR(op.MUL(x, 7.7 * 1.3) if other else op.MUL(op.MUL(x, 7.7), 1.3))


def mask_as_a_sum(op, x, other):
    keeps = np.tril(np.ones(ROWS, bool), 5)
    filled = op.ADD(x, np.float32(-1e9) * ~keeps) if other else op.SELECT_V2(keeps, x, -1e9)
    return op.SOFTMAX(filled, beta=1.0)


@pytest.mark.parametrize(
    "body",
    [root_at_its_pole, chaos, long_sum_in_another_order, factors_before_a_step, mask_as_a_sum],
)
def test_rounding_is_no_fault(judged, body):
    finding = judged(body, ROWS)
    assert (finding.fault, finding.inconclusive) == (None, None)


def test_a_fault_that_rounding_drowns_is_not_called_right(judged):
    assert not judged(lambda op, x, wrong: chaos(op, op.MUL(x, 1.01**wrong), 0), ROWS).is_right


def test_a_dynamic_depth_is_drawn_as_the_weights_need_it(judged):
    def body(op, x, other):
        x = op.TANH(x)
        return op.FULLY_CONNECTED(op.RESHAPE(x, [-1, 300]) if other else x, weights(5, 300), None)

    assert judged(body, (-1, -1)).is_right


def test_an_input_is_not_drawn_by_its_name():
    def body(op, x, mask, wrong):
        mask.name = "attention_mask"
        return op.SOFTMAX(op.ADD(x, op.RELU(mask) if wrong else mask), beta=1.0)

    with pytest.raises(MismatchError):
        assert_parity(*(build(lambda op, *v, n=n: body(op, *v, n), ROWS, ROWS) for n in (0, 1)))


def test_a_float_fault_before_a_quantize_is_not_taken_for_requantizing():
    def body(op, x, wrong):
        x = op.SELECT_V2(op.EQUAL(x, 0.375), 0.0, x) if wrong else x
        return op.QUANTIZE(x, like=tensor(ROWS, DType.INT8, 0.02))

    with pytest.raises(MismatchError):
        assert_parity(*(build(lambda op, x, n=n: body(op, x, n), ROWS) for n in (0, 1)))


def test_cancellation_is_refused_on_the_users_inputs():
    pair = [build(lambda op, x, n=n: differences_merged(op, x, n), ROWS) for n in (0, 1)]
    with pytest.raises(MismatchError):
        assert_parity(*pair, inputs={"x0": 101_325 + weights(*ROWS)})


def test_a_sample_meets_every_channel():
    channels = np.broadcast_to(np.arange(3), (1, 224, 224, 3))
    for most in (32, 1024, 4096, 1 << 16):
        assert np.bincount(sample(channels, most)).min() > most / 6


@pytest.mark.parametrize("axis", [0, 1])
def test_one_channel_that_is_a_step_up_is_no_rounding(axis):
    old = np.random.default_rng(0).integers(-100, 100, (64, 64), np.int8)
    step = np.moveaxis(np.broadcast_to(np.arange(64) == 5, old.shape), 1, axis)
    assert is_biased([old], [old + step])
    assert not is_biased([old], [old + np.eye(64, dtype=np.int8)])


@pytest.mark.parametrize(
    "first", shared_paths("models/regressions/*.a.tflite"), ids=lambda path: path.name
)
def test_shared_pairs(first):
    refusal("verify", first, first.with_name(first.name.replace(".a.", ".b.")), status=1)
