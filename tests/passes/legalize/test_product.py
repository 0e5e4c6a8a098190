import pytest

from circlepass.ir import Activation
from tests.support import SILENT, assert_fires, assert_stays, build, weights
from tests.support.layers import RELU, half

PASS = "replace_non_const_fc_with_batch_matmul"


@pytest.mark.parametrize(
    ("shape", "keep", "reshapes"),
    [((2, 4), False, 0), ((-1, 2, 4), True, 0), ((-1, 2, 4), False, 1), ((3, 2, 2), False, 1)],
)
def test_any_shape_of_input(shape, keep, reshapes):
    data = build(lambda op, x, w: op.FULLY_CONNECTED(x, w, None, keep_num_dims=keep), shape, (5, 4))
    assert_fires(data, PASS, {"BATCH_MATMUL": 1} | ({"RESHAPE": 1} if reshapes else {}))


def test_the_bias_and_the_activation_are_kept():
    def model(bias):
        return build(
            lambda op, x, w, b: op.FULLY_CONNECTED(x, w, bias(b), **RELU), (2, 4), (5, 4), (5,)
        )

    assert_fires(model(lambda b: b), PASS, {"BATCH_MATMUL": 1, "ADD": 1})
    assert_fires(model(lambda b: weights(5)), PASS, {"BATCH_MATMUL": 1, "ADD": 1})
    assert_fires(model(lambda b: 0 * weights(5)), PASS, {"BATCH_MATMUL": 1, "RELU": 1})


@pytest.mark.parametrize(("order", "left"), [([0, 2, 1], {}), ([1, 0, 2], {"TRANSPOSE": 1})])
def test_only_a_transpose_of_the_last_two_axes_is_absorbed(order, left):
    def body(op, x, w):
        operands = op.TRANSPOSE(x, order), op.TRANSPOSE(w, [1, 0])
        return op.FULLY_CONNECTED(*operands, None, keep_num_dims=True)

    assert_fires(build(body, (4, 4, 4), (4, 4)), PASS, {"BATCH_MATMUL": 1} | left)


@pytest.mark.parametrize("store", [half, lambda op, w: op.TRANSPOSE(w, [1, 0]), lambda op, w: w])
def test_constant_weights_stay(store):
    assert_stays(
        build(lambda op, x: op.FULLY_CONNECTED(x, store(op, weights(4, 4))), (2, 4)), PASS, SILENT
    )


def test_a_fused_tanh_stays():
    def body(op, x, w):
        return op.FULLY_CONNECTED(x, w, None, fused_activation_function=Activation.TANH)

    assert_stays(build(body, (2, 4), (5, 4)), PASS, "TANH")


def test_by_default_only_where_it_is_faster():
    def model(rows):
        return build(lambda op, x, w: op.FULLY_CONNECTED(x, w, None), (rows, 4), (5, 4))

    assert_fires(model(32), None, {"BATCH_MATMUL": 1}, target="litert")
    assert_stays(model(32), None, "Android's GPU delegate fails on BATCH_MATMUL")
    assert_stays(model(1), None, SILENT, target="litert")
    assert_stays(model(32), None, SILENT, target="micro")
