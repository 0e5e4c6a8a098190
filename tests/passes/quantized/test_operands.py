import pytest

from circlepass.ir import DType
from tests.support import SILENT, assert_fires, assert_stays, build
from tests.support.codes import codes

NAME = "simplify_integer_operands"
X = codes(-4.1372, 5.2913)


@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT16])
def test_a_term_that_changes_no_code_goes_with_what_computes_it(dtype):
    def body(op, x, y):
        return op.ABS(op.SUB(x, op.ABS(y, like=y), like=x), like=x)

    x = codes(dtype=dtype)
    assert_fires(
        build(body, x, codes(-1e-9, 1e-9, dtype, (4, 1))), None, {"ABS": 1}, target="micro"
    )
    assert_stays(build(body, x, codes(-0.1, 0.1, dtype, (4, 1))), NAME, SILENT)


@pytest.mark.parametrize("shapes", [[(4, 1), (4, 64)], [(-1, 64), (-1, 1)]])
def test_a_term_that_may_broadcast_the_sum_stays(shapes):
    x, y = codes(shape=shapes[0]), codes(-1e-9, 1e-9, shape=shapes[1])
    assert_stays(build(lambda op, x, y: op.ADD(x, y, like=x), x, y), NAME, SILENT)


def requantized(name, between):
    def body(op, x, y):
        return op.call(name, op.QUANTIZE(x, like=between), y, like=codes(-12, 14))

    return build(body, X, codes(-2, 3))


@pytest.mark.parametrize("name", ["ADD", "MUL", "SUB"])
def test_arithmetic_rescales_its_own_operand(name):
    data = requantized(name, codes(-7, 9))
    assert_stays(data, None, "it would requantize")
    assert_fires(data, None, {name: 1}, target="ethos-u55")


def test_a_quantize_that_clamps_stays():
    assert_stays(requantized("ADD", codes(-1, 9)), NAME, SILENT)
