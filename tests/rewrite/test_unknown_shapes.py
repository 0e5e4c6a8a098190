"""Where even the rank is unknown, equal shapes before and after prove nothing."""

import numpy as np
import pytest

from circlepass.ir import DType, Value
from tests.support import assert_fires, assert_stays, build, tensor

INPUTS = [np.float32([-4, -1, 2, 7]), np.int32([4])]
CHAINS = {
    "fuse_hardswish": lambda op, x, k: op.DIV(op.MUL(x, op.RELU6(op.ADD(x, 3))), 6 * k),
    "fuse_prelu": lambda op, x, k: op.ADD(op.RELU(x), op.MUL(op.MINIMUM(x, 0), 0.2 * k)),
    "remove_unnecessary_mul": lambda op, x, k: op.MUL(x, k),
    "transform_min_relu_to_relu6": lambda op, x, k: op.RELU(op.MINIMUM(x, 6 * k)),
}


def model(chain, shape):
    def body(op, x, sizes):
        unranked = op.RESHAPE(x, sizes, like=Value(DType.FLOAT32, None))
        return op.NEG(chain(op, unranked, np.ones(shape, np.float32)))

    return build(body, (4,), tensor((-1,), DType.INT32))


@pytest.mark.parametrize("name", CHAINS)
def test_only_a_scalar_can_be_dropped(name):
    assert_fires(model(CHAINS[name], ()), name, inputs=INPUTS)
    assert_stays(model(CHAINS[name], (1, 1, 1)), name, "may broadcast")


def test_a_constant_that_lives_on_is_no_obstacle():
    def chain(op, x, k):
        return op.ADD(*(op.MUL(op.MUL(x, 2 * k), 3) for _ in range(2)))

    passes = ["merge_constants", "common_subexpression_elimination"]
    leaves = {"RESHAPE": 1, "MUL": 1, "ADD": 1, "NEG": 1}
    assert_fires(model(chain, (2, 1)), passes, leaves, inputs=INPUTS)
