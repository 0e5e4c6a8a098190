import numpy as np
import pytest

from circlepass.ir import DType
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, run, tensor
from tests.support.parity import random_inputs
from tests.support.runtimes import run_in

SHAPE = (1, 3, 1, 2)


def tiled(counts, x=SHAPE):
    return build(lambda op, x: op.TILE(x, counts), x)


@pytest.mark.parametrize("x", [SHAPE, tensor(SHAPE, DType.INT8, 0.1, -5)], ids=["float", "int8"])
@pytest.mark.parametrize("counts", [[1, 1, 2, 1], [2, 1, 11, 3], [1, 70, 1, 1]])
def test_tflite_micro_gets_the_same_copies(counts, x):
    data = tiled(counts, x)
    after, inputs = assert_fires(data, None, target="micro"), random_inputs(data)
    assert ops_of(after).keys() == {"CONCATENATION"}
    np.testing.assert_array_equal(run_in("micro", after, inputs)[0], run(data, inputs)[0])


def test_it_stays_where_the_target_has_it():
    assert_stays(tiled([1, 1, 2, 1]), None, SILENT)


def test_computed_counts_stay():
    def body(op, x, counts):
        return op.TILE(x, counts, like=tensor((-1, -1, -1, -1)))

    data = build(body, SHAPE, tensor((4,), DType.INT32))
    assert_stays(data, None, "its counts are computed", target="micro")
