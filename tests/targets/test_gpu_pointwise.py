"""Pointwise convolutions with quantized weights and groups or a stride, in the real accelerator."""

import numpy as np

from tests.support import build, ops_of, run, run_passes, weights
from tests.support.npu import codes, conv, filters, window
from tests.support.runtimes import run_all

SHAPE = (1, 4, 4, 16)


def pointwise(op, x):
    quantized, forms = op.QUANTIZE(x, like=codes(SHAPE)), [(2, 1, 0), (1, 2, 0), (1, (1, 2), 1)]
    integers = [conv(op, quantized, (1, 1), 16, g, stride=s, padding=p) for g, s, p in forms]
    for each in integers:
        each.quantization = quantized.quantization
    kernel = op.DEQUANTIZE(filters(8, 1, 1, 4, axis=0))
    return [
        *map(op.DEQUANTIZE, integers),
        op.CONV_2D(x, filters(16, 1, 1, 8, axis=0), weights(16), **window(2)),
        op.CONV_2D(x, kernel, weights(8), **window()),
    ]


def test_groups_are_computed_apart_and_strides_as_slices():
    data, inputs = build(pointwise, SHAPE), [weights(*SHAPE)]
    result = run_passes(data, None, "gpu")[0]
    before, after = run_all("gpu", [(data, inputs), (result, inputs)])
    assert "will run on the CPU" not in after.log
    for right, old, new in zip(run(data, inputs), before, after, strict=True):
        assert np.abs(old - right).max() > 1
        # That is one step of the integers, and about what the CPU's dynamic-range kernel loses.
        np.testing.assert_allclose(new, right, atol=0.07)


def test_larger_kernels_and_floats_stay():
    def body(op, x):
        kernels = filters(8, 3, 1, 8, axis=0), weights(8, 1, 1, 8)
        return [op.CONV_2D(x, kernel, weights(8), **window()) for kernel in kernels]

    assert ops_of(run_passes(build(body, SHAPE), None, "gpu")[0]) == {"CONV_2D": 2}
