import numpy as np
import pytest

import circlepass
from circlepass.formats import load
from circlepass.ir import DType, Quantization, Value
from circlepass.targets import find_target
from tests.passes.legalize.test_fast_kernels import is_whole_in_xnnpack
from tests.support import assert_fires, assert_stays, build, ops_of, run, run_passes, tensor
from tests.support.parity import SILENT, random_inputs
from tests.support.runtimes import run_in

IN_FLOAT = "compute_slow_integers_in_float"
SCORES = (2, 32, 32)


def codes(shape, scale=0.03, zero_point=-35):
    return Value(DType.INT8, shape, None, Quantization.of(scale, zero_point))


def product(left=SCORES, right=SCORES, zero_point=-35, **options):
    def body(op, a, b):
        return op.BATCH_MATMUL(a, b, like=codes(None, 0.3, 3), **options)

    return build(body, tensor(left, DType.INT8, 0.008, 2), codes(right, zero_point=zero_point))


def softmax(shape=SCORES):
    return build(
        lambda op, x: op.SOFTMAX(x, beta=0.5, like=codes(shape, 2**-8, -128)), codes(shape)
    )


def squares():
    def body(op, x, mean):
        return op.SQUARED_DIFFERENCE(x, mean, like=codes(SCORES, 0.1, -128))

    return build(body, codes(SCORES), codes((2, 32, 1), 0.004))


@pytest.mark.parametrize(
    "data",
    [product(), product(zero_point=0), softmax(), squares()],
    ids=lambda data: "".join(ops_of(data)),
)
def test_litert_charges_for_what_xnnpack_hands_back(data):
    [node] = load(data).main.nodes
    assert find_target("litert", "tflite").cost.is_slow(node) != is_whole_in_xnnpack(data)


PRODUCTS = {
    "plain": product(),
    "highest zero point": product(zero_point=127),
    "lowest that two terms hold": product(zero_point=-127),
    "after a RELU": product(zero_point=-128),
    "adjoint": product((2, 24, 32), (2, 40, 24), adj_x=True, adj_y=True),
    "broadcast": product((3, 2, 32, 16), (16, 32)),
    "dynamic": product((-1, 32, 64), (-1, 64, 32)),
}


@pytest.mark.parametrize("data", PRODUCTS.values(), ids=PRODUCTS)
def test_a_product_keeps_its_integers_and_goes_to_xnnpack(data):
    after, inputs = run_passes(data, target="litert")[0], random_inputs(data)
    inputs[1].flat[:2] = -128, 127
    [expected] = run(data, inputs, xnnpack=False)
    assert len(np.unique(expected)) > 30
    assert is_whole_in_xnnpack(after)
    np.testing.assert_array_equal(run(after, inputs, xnnpack=False)[0], expected)
    assert np.abs(run(after, inputs)[0] - expected.astype(int)).max() <= 1
    assert run_passes(after, target="litert")[0] == after


@pytest.mark.parametrize("runtime", ["2.14", "gpu"])
def test_the_deeper_product_is_right_in_the_other_runtimes(runtime):
    data = product((1, *SCORES), (1, *SCORES))
    after, inputs = run_passes(data)[0], random_inputs(data)
    assert ops_of(after)["CONCATENATION"] == 2
    old, new = (run_in(runtime, each, inputs)[0].astype(int) for each in (data, after))
    assert np.abs(new - old).max() <= 1


def test_a_product_stays_where_nothing_is_gained():
    assert_stays(product((4, 1, 64), (4, 64, 200)), None, SILENT)
    assert_stays(product((2, 16, 8), (2, 8, 16)), None, SILENT)
    assert_stays(product(), None, SILENT, target="micro")
    report = circlepass.optimize(product(), oldest_runtime="2.14", verify=False).report
    assert report.after.operators == {"BATCH_MATMUL": 1}


@pytest.mark.parametrize(
    "data", [product(), softmax(), squares()], ids=lambda data: "".join(ops_of(data))
)
def test_floats_take_over_only_on_request(data):
    assert is_whole_in_xnnpack(assert_fires(data, IN_FLOAT))
    assert "DEQUANTIZE" not in ops_of(run_passes(data)[0])
    assert_stays(data, IN_FLOAT, SILENT, target="micro")


def test_a_small_softmax_stays_in_integers():
    assert_stays(softmax((1, 10)), IN_FLOAT, SILENT)
