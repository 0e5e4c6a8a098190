import numpy as np
import pytest

from circlepass.ir import DType
from tests.support import SILENT, assert_fires, assert_stays, build, run_passes, tensor
from tests.support.layers import RELU

PASS = "transform_sqrt_div_to_rsqrt_mul"


def root(op, x, epsilon=0.01):
    return op.SQRT(op.ADD(op.ABS(x), epsilon))


@pytest.mark.parametrize(
    ("body", "more"),
    [
        (lambda op, x: op.DIV(x, root(op, x), **RELU), {"MUL": 1}),
        (lambda op, x: op.DIV(3, root(op, x)), {"MUL": 1}),
        (lambda op, x: op.DIV(np.ones((1, 1, 1)), root(op, x)), {"MUL": 1}),
        (lambda op, x: op.DIV(1, root(op, x)), {}),
    ],
)
def test_with_an_epsilon_nothing_is_lost(body, more):
    data = build(body, (-1, 4))
    assert_fires(data, PASS, {"ABS": 1, "ADD": 1, "RSQRT": 1} | more)
    assert not run_passes(data, PASS)[1].rewrites[0].lossy


def test_without_one_it_applies_only_on_request():
    data = build(lambda op, x: op.DIV(x, op.SQRT(op.ABS(x))), (2, 4))
    assert_stays(data, None, "no epsilon")
    assert_fires(data, PASS, {"ABS": 1, "RSQRT": 1, "MUL": 1})
    assert run_passes(data, PASS)[1].rewrites[0].lossy


def test_a_root_that_others_use_stays():
    assert_stays(
        build(lambda op, x: (y := root(op, x), op.DIV(x, y)), (2, 4)), PASS, "a graph output"
    )


def test_quantized_values_stay():
    codes = tensor((4,), DType.INT16, 0.1)
    assert_stays(
        build(lambda op, x: op.DIV(x, op.SQRT(x, like=codes), like=codes), codes), PASS, SILENT
    )


def test_an_epsilon_guards_only_what_cannot_be_negative():
    assert_stays(build(lambda op, x: op.DIV(x, op.SQRT(op.ADD(x, 1))), (2, 4)), None, "no epsilon")
