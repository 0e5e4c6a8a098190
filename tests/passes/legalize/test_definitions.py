import numpy as np
import pytest

from circlepass.ir import DType, Quantization, Value
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, tensor, weights

SOFTMAX_PARTS = dict.fromkeys(["REDUCE_MAX", "SUB", "EXP", "SUM", "DIV"], 1)


def test_hard_swish():
    data = build(lambda op, x: op.HARD_SWISH(x), (-1, 64))
    assert_fires(data, "decompose_hardswish", {"ADD": 1, "RELU6": 1, "MUL": 2})
    assert_stays(data, None, SILENT)
    assert "HARD_SWISH" not in ops_of(assert_fires(data, None, target="onert"))


@pytest.mark.parametrize("shape", [(7,), (-1, 3, 7), (2, 1, 3, 2, 7)])
@pytest.mark.parametrize("beta", [1.0, 0.5, 1.000005])
def test_softmax(shape, beta):
    data = build(lambda op, x: op.SOFTMAX(op.ADD(x, 200), beta=beta), shape)
    assert_fires(
        data, "decompose_softmax", SOFTMAX_PARTS | {"ADD": 1} | ({"MUL": 1} if beta != 1 else {})
    )


@pytest.mark.parametrize(("name", "op"), [("hardswish", "HARD_SWISH"), ("softmax", "SOFTMAX")])
def test_quantized_operators_stay(name, op):
    data = build(lambda b, x: b.call(op, x, like=x), tensor([4], DType.INT8, 1 / 256, -128))
    assert_stays(data, f"decompose_{name}", "quantized")


@pytest.mark.parametrize(
    ("exponent", "count"),
    [(1, 1), (2, 1), (3, 2), (7, 4), (16, 4), (-1, 1), (-2, 2), (0.5, 1), (-0.5, 2), (2.5, 3)],
)
def test_small_powers(exponent, count):
    data = build(lambda op, x: op.POW(x, exponent), (4, 8))
    after = assert_fires(data, "decompose_pow", inputs=[weights(4, 8)], target="micro")
    assert "POW" not in ops_of(after)
    assert ops_of(after).total() == count


@pytest.mark.parametrize(
    ("exponent", "because"),
    [
        *((each, "no whole or half number") for each in (0.3, 17, np.inf, np.nan)),
        *((each, "not one constant") for each in (0, [2, 3])),
        ([[2], [2]], "shape would change"),
    ],
)
def test_other_powers_stay(exponent, because):
    assert_stays(build(lambda op, x: op.POW(x, exponent), (2,)), "decompose_pow", because)


def lookup(table):
    return build(
        lambda op, ids: op.EMBEDDING_LOOKUP(ids, table, like=tensor([3, 4])),
        tensor([3], DType.INT32),
    )


def test_a_lookup_becomes_gather_unless_it_also_dequantizes():
    name = "replace_embedding_lookup_with_gather"
    assert_fires(lookup(weights(5, 4)), name, {"GATHER": 1})
    codes = Value.constant(np.ones((5, 4), np.int8), None, Quantization.of(1))
    assert_stays(lookup(codes), name, "not of floats")
