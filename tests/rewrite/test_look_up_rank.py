"""XNNPACK joins 8-bit functions in a row into one look-up, and loses an axis that they add."""

import numpy as np
import pytest

from circlepass.ir import DType, Quantization
from tests.support import build, run, run_passes, tensor

CODES = [np.ones((2, 4), np.int8)]


def model(function, is_first):
    def widened(op, x):
        number = op.constant(np.int8([[[53]]]), quantization=Quantization.of(0.07))
        return op.ADD(x, number, like=tensor((1, 2, 4), DType.INT8, 0.07))

    def body(op, x):
        def mapped(y):
            return op.call(function, y, like=tensor(y.shape, DType.INT8, 1 / 256, -128))

        return widened(op, mapped(x)) if is_first else mapped(widened(op, x))

    return build(body, tensor((2, 4), DType.INT8, 0.07))


@pytest.mark.parametrize("is_first", [True, False])
def test_xnnpack_has_the_fault(is_first):
    assert run(model("LOGISTIC", is_first), CODES)[0].shape == (2, 4)


def test_no_rewrite_brings_it_in():
    def body(op, x):
        clamped = op.RELU6(x, like=tensor((2, 4), DType.INT8, 0.07, -9))
        number = op.constant(np.int8([[[53]]]), quantization=Quantization.of(0.07))
        return op.ADD(clamped, number, like=tensor((1, 2, 4), DType.INT8, 0.03))

    data = build(body, tensor((2, 4), DType.INT8, 0.07), format="circle")
    after, outcome = run_passes(data)
    assert any("after another function" in each.miss.reason for each in outcome.misses)
    assert run(after, CODES)[0].shape == (1, 2, 4)
