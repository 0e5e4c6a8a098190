import numpy as np
import pytest

from tests.support import SILENT, assert_fires, assert_stays, build, weights
from tests.support.layers import RELU, half

A, B = weights(4, seed=1), weights(1, 4, seed=2)
BOTH = ["merge_constants", "fuse_mul_with_div"]


@pytest.mark.parametrize(
    ("body", "leaves"),
    [
        (lambda op, x: op.MUL(op.MUL(A, op.MUL(x, 3)), B, **RELU), {"MUL": 1}),
        (lambda op, x: op.MUL(op.DIV(op.DIV(x, A), 3), half(op, B)), {"MUL": 1}),
        (lambda op, x: op.SUB(op.ADD(A, op.ADD(x, 3)), B, **RELU), {"ADD": 1}),
        (lambda op, x: op.SUB(A, op.ADD(x, B)), {"SUB": 1}),
        (lambda op, x: op.SUB(A, op.SUB(B, x)), {"ADD": 1}),
        (lambda op, x: op.MUL(op.SUB(B, op.MUL(x, A)), 2, **RELU), {"MUL": 1, "ADD": 1}),
        (lambda op, x: op.ADD(op.DIV(op.SUB(x, A), 3), B), {"MUL": 1, "ADD": 1}),
    ],
)
@pytest.mark.parametrize("shape", [(4,), (-1, 3, 4)])
def test_chains_shrink(body, leaves, shape):
    assert_fires(build(body, shape), "merge_constants", leaves)


@pytest.mark.parametrize("shape", [(), (3, 4)])
@pytest.mark.parametrize("a", [1.1, np.full((1, 1, 1), 1.1), A])
def test_mul_with_div_keeps_the_rank(a, shape):
    data = build(lambda op, x: op.DIV(op.MUL(a, x), 2.2), shape, format="circle")
    assert_fires(data, "fuse_mul_with_div", {"MUL": 1})
    data = build(lambda op, x: op.DIV(2.2, op.MUL(x, a), **RELU), shape)
    assert_fires(data, "fuse_mul_with_div", {"DIV": 1})


STAYING = {
    "rounding on purpose": (lambda op, x: op.SUB(op.ADD(x, 2.0**23), 2.0**23), "requantize"),
    "rounding of small numbers": (lambda op, x: op.SUB(op.ADD(x, 1), 1), "are there to round"),
    "two masks": (
        lambda op, x: op.ADD(op.ADD(x, [0, 0, 0, -3.4e38]), [0, 0, -3.4e38, -3.4e38]),
        "requantize",
    ),
    "a mask from a flag": (lambda op, x: op.ADD(op.MUL(op.SUB(1, x), -3.4e38), 1), "requantize"),
    "centring": (lambda op, x: op.ADD(op.MUL(op.SUB(x, 1000), 50), 1), "requantize"),
    "overflow": (lambda op, x: op.MUL(op.MUL(x, 1e30), 1e30), "requantize"),
    "beyond float16": (lambda op, x: op.MUL(op.MUL(x, 3e4), 3e4), "infinite in float16"),
    "overflow and back": (lambda op, x: op.DIV(op.MUL(x, 1e38), 1e38), "requantize"),
    "an underflowing quotient": (lambda op, x: op.DIV(1e-30, op.MUL(x, 1e30)), "requantize"),
    "division by zero": (lambda op, x: op.DIV(op.MUL(x, 2), [1, 0, 1, 1]), "requantize"),
    "a zero in the divisor": (lambda op, x: op.DIV(2, op.MUL(x, [1, 0, 1, 1])), "requantize"),
    "index arithmetic": (
        lambda op, x: op.FLOOR(op.ADD(op.DIV(op.MUL(x, 10), 3), x)),
        "its last bits",
    ),
    "a logarithm's bucket": (
        lambda op, x: op.FLOOR(op.LOG(op.DIV(op.MUL(x, 10), 3))),
        "its last bits",
    ),
    "an activation between": (lambda op, x: op.MUL(op.MUL(x, A, **RELU), B), SILENT),
    "another user": (lambda op, x: (y := op.MUL(x, A), op.MUL(y, B)), SILENT),
    "a larger constant": (lambda op, x: op.MUL(op.MUL(x, A), weights(3, 1)), "would be larger"),
    "x as a divisor": (lambda op, x: op.MUL(op.DIV(A, x), B), SILENT),
}


@pytest.mark.parametrize("case", STAYING)
def test_what_must_stay(case):
    body, because = STAYING[case]
    assert_stays(build(body, (3, 4)), BOTH, because)
