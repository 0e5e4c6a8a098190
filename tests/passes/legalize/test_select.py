import numpy as np
import pytest

from circlepass.ir import DType
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, tensor
from tests.support.runtimes import run_in

WHOLE = tensor((2, 3), DType.INT32)


def select(name, mask):
    given = tensor(mask, DType.BOOL)
    return build(lambda op, c, a, b: op.call(name, c, a, b, like=WHOLE), given, WHOLE, WHOLE)


@pytest.mark.parametrize(("name", "shape"), [("SELECT", (2, 3)), ("SELECT_V2", (3,))])
def test_tflite_micro_chooses_among_any_integers(name, shape):
    mask = np.arange(np.prod(shape)).reshape(shape) % 2 == 0
    first = np.array([[2**31 - 1, -(2**31), 7], [0, -1, 2**24 + 1]], np.int32)
    inputs = [mask, first, ~first]
    after = assert_fires(select(name, shape), None, target="micro", inputs=inputs)
    assert ops_of(after).keys() == {"CAST", "SUB", "MUL", "ADD"}
    np.testing.assert_array_equal(run_in("micro", after, inputs)[0], np.where(*inputs))


def test_it_stays_where_the_target_has_it():
    assert_stays(select("SELECT_V2", (2, 3)), None, SILENT)


def test_a_select_of_rows_is_not_taken_for_a_broadcast():
    square = tensor((3, 3), DType.INT32)
    rows = build(lambda op, c, a: op.SELECT(c, a, op.MUL(a, 2)), tensor((3,), DType.BOOL), square)
    inputs = [np.array([True, False, False]), np.arange(9, dtype=np.int32).reshape(3, 3)]
    after = assert_fires(rows, None, target="micro", inputs=inputs)
    assert "SELECT" not in ops_of(after)
