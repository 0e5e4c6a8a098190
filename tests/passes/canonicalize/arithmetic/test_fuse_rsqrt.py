import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DType, Quantization, Value
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, run, run_passes, tensor

STEP = 2**-12


def reciprocal_root(code=32767, shape=(1,), **options):
    def body(op, x):
        one = Value.constant(np.full(shape, code, np.int16), None, Quantization.of(1 / 32767))
        root = op.SQRT(x, like=tensor((4,), DType.INT16, 2**-10))
        return op.DIV(one, root, like=tensor((4,), DType.INT16, STEP), **options)

    return build(body, tensor((4,), DType.INT16, 2**-8))


def test_it_becomes_rsqrt_with_the_quantization_of_the_quotient():
    after, outcome = run_passes(reciprocal_root(), "fuse_rsqrt")
    assert ops_of(after) == {"RSQRT": 1}
    assert outcome.rewrites[0].lossy
    assert load(after).main.outputs[0].quantization == Quantization.of(STEP)
    (codes,) = run(after, [np.int16([16, 25, 64, 100]) * 256])
    np.testing.assert_allclose(codes, 1 / np.array([4, 5, 8, 10]) / STEP, atol=1)


@pytest.mark.parametrize(
    ("options", "because"),
    [
        ({"code": 32700}, SILENT),
        ({"shape": (1, 1)}, "shape would change"),
        ({"fused_activation_function": 3}, "fused RELU6"),
    ],
)
def test_another_numerator_a_broadcast_or_a_clamp_stays(options, because):
    assert_stays(reciprocal_root(**options), "fuse_rsqrt", because)


@pytest.mark.parametrize(("epsilon", "is_lossy"), [(1e-5, False), (0, True)])
def test_in_float_it_is_exact_where_an_epsilon_keeps_the_root_from_zero(epsilon, is_lossy):
    data = build(lambda op, x: op.DIV(1, op.SQRT(op.ADD(op.SQUARE(x), epsilon))), (4,))
    assert_fires(data, "fuse_rsqrt", {"SQUARE": 1, "ADD": 1, "RSQRT": 1})
    assert bool(run_passes(data, "fuse_rsqrt")[1].rewrites[0].lossy) == is_lossy


def test_another_float_numerator_stays():
    assert_stays(build(lambda op, x: op.DIV(2, op.SQRT(x)), (4,)), "fuse_rsqrt", SILENT)
