import numpy as np
import pytest

from circlepass.ir import DType, Quantization
from tests.support import SILENT, assert_fires, assert_stays, build, tensor
from tests.support.layers import RELU, half

STEPS = [("ADD", 0, "add"), ("SUB", 0, "add"), ("MUL", 1, "mul"), ("DIV", 1, "div")]
ALL = [f"remove_unnecessary_{name}" for name in ("add", "mul", "div")]


@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.INT32])
@pytest.mark.parametrize("shape", [(), (1, 4)])
@pytest.mark.parametrize(("step", "neutral", "name"), STEPS)
def test_the_operator_goes(step, neutral, name, shape, dtype):
    def body(op, x):
        return op.call(step, op.NEG(x), np.full(shape, neutral))

    assert_fires(build(body, tensor((-1, 4), dtype)), f"remove_unnecessary_{name}", {"NEG": 1})


def test_a_float16_constant_on_the_left_leaves_its_activation():
    data = build(lambda op, x: op.MUL(half(op, np.ones(4)), x, **RELU), (2, 4), format="circle")
    assert_fires(data, ALL, {"RELU": 1})


@pytest.mark.parametrize(("step", "neutral", "name"), STEPS)
@pytest.mark.parametrize(
    ("shape", "constant", "because"),
    [
        ((2, 1), np.zeros(4), "shape would change"),
        ((2, -1), np.zeros(4), "shape would change"),
        ((4,), np.zeros((1, 1)), "shape would change"),
        ((2,), np.array([0, np.nan]), SILENT),
        ((2,), np.array(1e-6), SILENT),
    ],
)
def test_broadcasts_and_other_numbers_stay(step, neutral, name, shape, constant, because):
    assert_stays(
        build(lambda op, x: op.call(step, op.NEG(x), constant + neutral), shape), ALL, because
    )


@pytest.mark.parametrize(
    ("body", "because"),
    [
        (lambda op, x: op.SUB(0, op.NEG(x)), SILENT),
        (lambda op, x: op.DIV(1, op.NEG(x)), SILENT),
        (lambda op, x: op.DIV(1, op.ADD(op.NEG(x), 0)), "-0.0"),
        (lambda op, x: op.MUL(x, 1), "a graph output"),
        (lambda op, x: op.ADD(half(op, np.arange(4)), 0), "a graph output"),
        (
            lambda op, x: op.SOFTMAX(op.ADD(op.SELECT_V2(op.LESS(x, 0), x, -np.inf), 0), beta=1.0),
            "masked row",
        ),
    ],
    ids=[
        "0 - x",
        "1 / x",
        "the sign of zero shows",
        "an input as output",
        "a constant as output",
        "a mask",
    ],
)
def test_what_must_stay(body, because):
    assert_stays(build(body, (2, 4)), ALL, because)


def test_a_code_of_one_is_not_the_number_one():
    def body(op, x):
        factor = op.constant(np.int8(1), quantization=Quantization.of(0.5))
        return op.MUL(op.RESHAPE(x, [8]), factor, like=tensor((8,), DType.INT8, 0.1))

    assert_stays(build(body, tensor((2, 4), DType.INT8, 0.1)), ALL, SILENT)


def test_the_sign_of_zero_shows_through_a_function():
    data = build(lambda op, x: op.DIV(1, op.SIN(op.ADD(op.NEG(x), 0))), (2, 4))
    assert_stays(data, ALL, "-0.0")
