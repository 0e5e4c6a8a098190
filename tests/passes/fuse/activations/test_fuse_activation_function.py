from functools import partial
from itertools import product

import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import Activation, DType, Quantization, Value
from tests.support import (
    SILENT,
    assert_fires,
    assert_stays,
    build,
    ops_of,
    run_passes,
    tensor,
    weights,
)
from tests.support.layers import IMAGE, RELU, C, conv, dwconv, fc, int8, pool, tconv
from tests.support.runtimes import run_all

PASS = "fuse_activation_function"


def svdf(op, x):
    state = Value(DType.FLOAT32, (2, 3 * C), is_variable=True)
    operands = op.RESHAPE(x, [2, 64]), weights(C, 64), weights(C, 3), weights(C), state
    return op.SVDF(*operands, rank=1, like=tensor((2, C)))


HOSTS = [
    *(conv, dwconv, fc, pool, svdf),
    *(lambda op, x, k=k: op.call(k, x, weights(C)) for k in ("ADD", "SUB", "MUL", "DIV")),
    *(lambda op, x, k=k: pool(op, x, k) for k in ("AVERAGE_POOL_2D", "L2_POOL_2D")),
    lambda op, x: fc(op, x, int8),
    lambda op, x: op.TRANSPOSE(op.RESHAPE(conv(op, x), [8, 16]), [1, 0]),
]


@pytest.mark.parametrize("clamp", ["RELU", "RELU6", "RELU_N1_TO_1"])
@pytest.mark.parametrize("host", HOSTS)
def test_every_host_honours_every_clamp(host, clamp):
    data = build(lambda op, x: op.call(clamp, host(op, x)), IMAGE)
    assert clamp not in ops_of(assert_fires(data, PASS))


def test_circles_instance_norm():
    def body(op, x):
        return op.RELU(op.INSTANCE_NORM(x, weights(C), weights(C, seed=1), epsilon=1e-3))

    assert_fires(build(body, IMAGE, format="circle"), PASS, {"INSTANCE_NORM": 1})


@pytest.mark.parametrize(
    ("first", "second", "both"),
    [
        ("RELU", "RELU6", "RELU6"),
        ("RELU6", "RELU", "RELU6"),
        ("RELU", "RELU", "RELU"),
        ("RELU", "RELU_N1_TO_1", None),
        ("TANH", "RELU", None),
    ],
)
def test_two_clamps_combine_where_one_can_say_it(first, second, both):
    def body(op, x):
        return op.call(second, op.MUL(x, 5, fused_activation_function=Activation[first]))

    if both is None:
        assert_stays(build(body, IMAGE), PASS, "work of both")
    else:
        (node,) = load(assert_fires(build(body, IMAGE), PASS)).main.nodes
        assert node.activation == Activation[both]


@pytest.mark.parametrize(
    ("body", "because"),
    [
        (lambda op, x: op.TANH(conv(op, x)), SILENT),
        (lambda op, x: op.RELU(op.CONCATENATION(x, x, axis=0)), SILENT),
        (lambda op, x: op.RELU(op.L2_NORMALIZATION(x)), SILENT),
        (lambda op, x: op.RELU(tconv(op, x)), "older kernels"),
        (lambda op, x: (y := conv(op, x), op.RELU(y)), "a graph output"),
        (lambda op, x: op.ADD(y := conv(op, x), op.RELU(y), **RELU), "used elsewhere"),
    ],
)
def test_what_must_stay(body, because):
    assert_stays(build(body, IMAGE), PASS, because)


def quantized(host, clamp, dtype, scale=0.07, final_scale=None):
    zero_point = {DType.INT8: -20, DType.UINT8: 100, DType.INT16: 0}[dtype]
    codes = tensor((8, 16), dtype, scale, zero_point)

    def body(op, x):
        other = op.constant(np.arange(16), dtype, Quantization.of(0.03))
        result = op.call(host, x, other, like=codes, pot_scale_int16=False)
        return op.call(clamp, result, like=tensor((8, 16), dtype, final_scale or scale, zero_point))

    return build(body, codes)


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8, DType.INT16])
@pytest.mark.parametrize("clamp", ["RELU", "RELU6"])
@pytest.mark.parametrize("host", ["ADD", "SUB"])
def test_quantized_clamps_fuse_where_the_codes_stay_the_same(host, clamp, dtype):
    assert_fires(quantized(host, clamp, dtype), PASS, {host: 1})
    assert_stays(quantized(host, clamp, dtype, final_scale=0.02), None, "would requantize")


@pytest.mark.parametrize("dtype", [DType.INT8, DType.UINT8, DType.INT16])
@pytest.mark.parametrize(("host", "clamp"), [("ADD", "RELU"), ("SUB", "RELU"), ("MUL", "RELU6")])
def test_a_clamp_that_rescales_fuses_when_named(host, clamp, dtype):
    assert_fires(quantized(host, clamp, dtype, final_scale=0.02), PASS, {host: 1})


def test_a_clamp_that_rescales_stays_behind_a_narrower_range():
    assert_stays(quantized("ADD", "RELU", DType.INT8, final_scale=0.1), PASS, "narrower")
    assert_stays(quantized("ADD", "RELU", DType.INT8, final_scale=1e-4), PASS, "may not take")


def test_a_limit_halfway_between_two_codes_stays():
    assert_stays(quantized("ADD", "RELU6", DType.INT8, scale=6 / 32.5), PASS, "other integers")


@pytest.mark.parametrize(("target", "format"), [("onert", "circle"), ("micro", "tflite")])
def test_the_other_runtimes_honour_what_is_fused_for_them(target, format):
    x, jobs = [3 * weights(*IMAGE)], []
    for host, clamp in product(HOSTS, ["RELU", "RELU6"]):
        if host is not svdf:
            body = partial(lambda h, c, op, x: op.call(c, h(op, x)), host, clamp)
            data = build(body, IMAGE, format=format)
            jobs += [(data, x), (run_passes(data, PASS, target)[0], x)]
    results = run_all(target, jobs)
    pairs = [p for p in zip(results[::2], results[1::2], strict=True) if isinstance(p[0], list)]
    assert len(pairs) >= 18
    for before, after in pairs:
        np.testing.assert_allclose(after[0], before[0], atol=1e-5)
