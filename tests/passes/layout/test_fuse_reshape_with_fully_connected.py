import numpy as np
import pytest

from circlepass.ir import Activation, DType, Quantization
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, run, tensor, weights
from tests.support.runtimes import run_in

PASS = "fuse_reshape_with_fully_connected"
ALONE = {"FULLY_CONNECTED": 1}


def dense(after=lambda op, y: y, flat=(-1, 8), restored=(-1, 3, 5), stored=None, **options):
    def body(op, x):
        kernel = stored(op) if stored else weights(5, 8)
        y = op.FULLY_CONNECTED(op.RESHAPE(x, flat), kernel, None, **options)
        return op.RESHAPE(after(op, y), restored)

    return body


def int8_weights(op):
    return op.constant(30 * weights(5, 8), DType.INT8, Quantization.of(0.02))


@pytest.mark.parametrize("batch", [2, -1])
@pytest.mark.parametrize("stored", [None, int8_weights])
def test_both_reshapes_go(batch, stored):
    body = dense(stored=stored, fused_activation_function=Activation.RELU)
    assert_fires(build(body, (batch, 3, 8)), PASS, ALONE)


@pytest.mark.parametrize("target", ["onert", "micro"])
@pytest.mark.parametrize("restored", [(2, 3, 5), (6, 5)])
def test_other_runtimes_agree(target, restored):
    data = build(
        dense(restored=restored), (2, 3, 8), format="circle" if target == "onert" else "tflite"
    )
    after, inputs = assert_fires(data, PASS, ALONE, target=target), [weights(2, 3, 8)]
    np.testing.assert_allclose(run_in(target, after, inputs)[0], run(data, inputs)[0], atol=1e-5)


def test_across_a_bias_and_an_activation():
    body = dense(lambda op, y: op.GELU(op.ADD(weights(1, 5), y)))
    assert_fires(build(body, (2, 3, 8)), PASS, ALONE | {"ADD": 1, "GELU": 1})


def test_quantized():
    def body(op, x):
        like = tensor((6, 5), DType.INT8, 0.3, 2)
        y = op.FULLY_CONNECTED(op.RESHAPE(x, [6, 8]), int8_weights(op), None, like=like)
        return op.RESHAPE(y, [2, 3, 5])

    assert_fires(build(body, tensor((2, 3, 8), DType.INT8, 0.05, -3)), PASS, ALONE, target="litert")


@pytest.mark.parametrize(("leading", "left"), [([0, 1], 0), ([1, 0], 1)])
def test_computed_shapes(leading, left):
    def body(op, x):
        sizes = op.GATHER(op.SHAPE(x, out_type=DType.INT32), leading)
        flat = op.PACK(op.REDUCE_PROD(sizes, [0]), 8, values_count=2)
        return dense(flat=flat, restored=op.CONCATENATION(sizes, [5]))(op, x)

    after = assert_fires(build(body, (-1, -1, 8)), PASS, inputs=[weights(2, 3, 8)])
    assert ops_of(after)["RESHAPE"] == left


def test_joined_heads_need_one_reshape():
    assert_fires(build(dense(), (2, 3, 2, 4)), PASS, ALONE | {"RESHAPE": 1})


def test_an_addend_that_varies_by_row_keeps_its_reshape():
    data = build(dense(lambda op, y: op.ADD(y, weights(6, 5))), (2, 3, 8))
    assert_fires(data, PASS, ALONE | {"ADD": 1, "RESHAPE": 1})


def test_reshapes_that_change_the_last_axis_stay():
    assert_stays(build(dense(restored=(2, 5, 3)), (2, 6, 4)), PASS, SILENT)
