import numpy as np
import pytest

from circlepass.ir import DType
from tests.support import assert_same_values, build, ops_of, run_passes, tensor
from tests.support.npu import codes, in_vela
from tests.support.runtimes import run_in

INDICES = np.int32([-(2**31), -97, -96, -48, -1, 0, 1, 47, 48, 2**31 - 1])
PIXELS = np.arange(256, dtype=np.uint8).reshape(1, 8, 8, 4)


def lowered(data, target="micro"):
    result, outcome = run_passes(data, None, target)
    return result, " ".join(each.reason for each in outcome.misses)


def test_floor_division_is_exact_in_micro_for_either_sign():
    divisors = np.int32([[48], [1], [7]])

    def body(op, x):
        return [op.FLOOR_DIV(x, divisors), op.FLOOR_MOD(x, divisors)]

    data = build(body, tensor(INDICES.shape, DType.INT32))
    result, _ = lowered(data)
    assert_same_values(data, result, [INDICES])
    found = run_in("micro", result, [INDICES])
    np.testing.assert_array_equal(found, np.divmod(INDICES, divisors))


def test_an_index_needs_no_correction():
    def body(op, x):
        return op.FLOOR_DIV(op.ARG_MAX(x, 1, output_type=DType.INT32), 4)

    data = build(body, (3, 16))
    result, _ = lowered(data)
    assert ops_of(result) == {"ARG_MAX": 1, "DIV": 1}
    assert_same_values(data, result)


def test_a_divisor_of_unknown_sign_stays():
    data = build(lambda op, x, y: op.FLOOR_DIV(x, y), *[tensor((4,), DType.INT32)] * 2)
    result, reasons = lowered(data)
    assert ops_of(result) == {"FLOOR_DIV": 1} and "the divisor is positive" in reasons


def widened(op, x, dtype=DType.FLOAT32):
    return op.CAST(x, like=tensor(x.shape, dtype))


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.INT32])
def test_every_pixel_keeps_its_value_in_micro(dtype):
    data = build(lambda op, x: widened(op, x, dtype), tensor(PIXELS.shape, DType.UINT8))
    result, _ = lowered(data)
    assert_same_values(data, result, [PIXELS])
    np.testing.assert_array_equal(run_in("micro", result, [PIXELS])[0], PIXELS)
    assert ops_of(lowered(data, "gpu")[0]) == {"CAST": 1}


def test_pixels_reach_an_npu_without_floats():
    def body(op, x):
        x = op.QUANTIZE(widened(op, x), like=tensor(x.shape, DType.INT8, 1.0, -128))
        return op.ADD(x, x, like=codes(x.shape))

    data = build(body, tensor(PIXELS.shape, DType.UINT8))
    result, _ = lowered(data, "ethos-u55")
    assert_same_values(data, result, [PIXELS])
    assert in_vela(result)[0] == ["RESHAPE"]
