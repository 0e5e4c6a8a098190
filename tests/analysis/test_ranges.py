import numpy as np
import pytest

from circlepass.analysis.ranges import Ranges, lower_bound
from circlepass.formats import load
from circlepass.ir import DType
from circlepass.passes.common.low_rank import cast
from tests.support import build, run, tensor
from tests.support.layers import RELU
from tests.support.models import graph_of

X = np.float32([[-3, -0.0, 0, 2]] * 2)


def bound_of(data):
    return lower_bound(load(data).main.outputs[0])


@pytest.mark.parametrize(
    ("body", "bound"),
    [
        (lambda op, x: op.TRANSPOSE(op.RELU6(x), [1, 0]), 0),
        (lambda op, x: op.SUB(x, 1, **RELU), 0),
        (lambda op, x: op.ADD(op.MEAN(op.MUL(x, x), [1]), [0.5, 2]), 0.5),
        (lambda op, x: op.MAXIMUM(x, 0.25), 0.25),
        (lambda op, x: op.DIV(op.SUM(op.POW(x, 2), [1]), 4), 0),
        (lambda op, x: op.REDUCE_MAX(op.ABS(x), [1]), 0),
    ],
)
def test_what_the_operators_prove(body, bound):
    data = build(body, X.shape)
    assert bound_of(data) == bound <= run(data, [X])[0].min()


@pytest.mark.parametrize(
    ("body", "x"),
    [
        (lambda op, x: op.ADD(x, 1), X),
        (lambda op, x: op.MUL(op.ABS(x), [1, 1, 1, -1]), X),
        (lambda op, x: op.SUB(op.ABS(x), 1), X),
        (lambda op, x: op.DIV(1, op.MUL(op.EXP(x), -0.0)), X),
        (lambda op, x: op.MUL(x, x), np.int32([50_000])),
        (lambda op, x: op.REDUCE_MAX(op.ABS(x), [1]), X[:, :0]),
    ],
)
def test_what_can_be_negative(body, x):
    data = build(body, tensor((-1,) * x.ndim, DType.of(x.dtype)))
    assert bound_of(data) <= run(data, [x], xnnpack=False)[0].min() < 0


def test_a_float_bound_does_not_rest_on_digits_that_rounding_loses():
    tiny = build(lambda op, x: op.SQUARE(op.MAXIMUM(x, 1e-30)), X.shape)
    assert bound_of(tiny) == 0 == run(tiny, [X])[0].min()


def test_a_cast_of_floats_or_quantized_values_takes_no_range_from_their_real_numbers():
    def range_of(x):
        graph = graph_of(lambda op, x: cast(op, op.RELU6(x, like=x), DType.INT64), x)
        return Ranges().of(graph.outputs[0])

    assert range_of(tensor((4,))) == (-(2**63), 2**63 - 1)
    assert range_of(tensor((4,), DType.INT8, 0.1)) == (-128, 127)
