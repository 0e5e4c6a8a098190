import numpy as np
import pytest

from circlepass.ir import DType
from tests.support import (
    SILENT,
    assert_fires,
    assert_stays,
    build,
    ops_of,
    run,
    run_passes,
    tensor,
    weights,
)

SHAPE = (2, 4)
ON_THE_GRID = [np.float32([[-3, -2, -1, 0], [1, 2, 3, 4]])]
"""Rounding changes none of these, so a lossy pass has to keep them."""


def coded(scale, dtype=DType.INT8, zero_point=0):
    return tensor(SHAPE, dtype, scale, zero_point)


def round_trip(op, x, scale, dtype=DType.INT8):
    return op.DEQUANTIZE(op.QUANTIZE(x, like=coded(scale, dtype)))


def default_keeps(data):
    return ops_of(run_passes(data)[0]) == ops_of(data)


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8, DType.INT16])
@pytest.mark.parametrize("through_float", [False, True])
def test_a_quantize_that_changes_nothing_goes_by_default(dtype, through_float):
    codes = coded(0.37, dtype, 0 if dtype is DType.INT16 else 9)

    def body(op, x):
        return op.DEQUANTIZE(op.QUANTIZE(op.DEQUANTIZE(x) if through_float else x, like=codes))

    assert_fires(build(body, codes), None, {"DEQUANTIZE": 1}, tolerance=0)


@pytest.mark.parametrize("other", [coded(0.25), coded(0.5, zero_point=1), coded(0.5, DType.UINT8)])
def test_a_quantize_that_rescales_stays(other):
    data = build(lambda op, x: op.QUANTIZE(x, like=other), coded(0.5))
    assert_stays(data, "remove_redundant_quantize", SILENT)


def test_the_first_of_two_quantizes_goes_only_on_request():
    data = build(lambda op, x: round_trip(op, op.QUANTIZE(x, like=coded(0.5)), 0.25), SHAPE)
    leaves = {"QUANTIZE": 1, "DEQUANTIZE": 1}
    assert_fires(data, "remove_redundant_quantize", leaves, inputs=ON_THE_GRID)
    assert default_keeps(data)


def test_two_quantizes_stay_where_no_kernel_does_both():
    def body(op, x):
        return op.QUANTIZE(op.QUANTIZE(x, like=coded(0.5)), like=coded(0.5, DType.UINT8, 128))

    assert_stays(
        build(body, coded(0.25, DType.INT16)), "remove_redundant_quantize", "no QUANTIZE kernel"
    )


def test_a_round_trip_goes_only_on_request():
    data = build(lambda op, x: round_trip(op, op.NEG(x), 0.5), SHAPE)
    assert_fires(data, "remove_quantdequant", {"NEG": 1}, inputs=ON_THE_GRID)
    assert default_keeps(data)


def test_a_round_trip_from_codes_still_gives_floats():
    data = build(lambda op, x: round_trip(op, x, 0.5), coded(1))
    assert_fires(data, "remove_quantdequant", {"DEQUANTIZE": 1}, inputs=[np.int8(ON_THE_GRID[0])])


def test_the_first_round_trip_after_a_product_goes():
    def model(layer):
        return build(lambda op, x: round_trip(op, round_trip(op, layer(op, x), 1), 0.25), SHAPE)

    data = model(lambda op, x: op.FULLY_CONNECTED(x, 2 * np.eye(4, dtype=np.float32), None))
    leaves = {"FULLY_CONNECTED": 1, "QUANTIZE": 1, "DEQUANTIZE": 1}
    after = assert_fires(data, "remove_qdq_for_mpo", leaves, inputs=ON_THE_GRID)
    assert (run(after, [np.full(SHAPE, 0.125, np.float32)])[0] == 0.25).all()
    assert_stays(model(lambda op, x: op.TANH(x)), "remove_qdq_for_mpo", SILENT)


@pytest.mark.parametrize(("before", "leaves"), [("NEG", {"NEG": 1}), (None, {"RESHAPE": 1})])
def test_fake_quant_goes_only_on_request(before, leaves):
    def body(op, x):
        return op.FAKE_QUANT(op.call(before, x) if before else x, min=-128, max=127, num_bits=8)

    data = build(body, SHAPE)
    after = assert_fires(data, "remove_fakequant", leaves, inputs=ON_THE_GRID)
    assert (abs(run(after, [weights(*SHAPE)])[0]) == abs(weights(*SHAPE))).all()
    assert default_keeps(data)
