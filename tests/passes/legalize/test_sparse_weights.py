"""Sparse weights, in the runtimes that cannot read them."""

import numpy as np
import pytest

import circlepass
from circlepass.errors import MismatchError
from circlepass.formats import load
from circlepass.ir import DType, Quantization, Value
from tests.support import build, ops_of, run, run_passes, tensor
from tests.support.parity import random_inputs
from tests.support.runtimes import run_in
from tests.support.sparse import (
    BIAS,
    SHAPE,
    WINDOW,
    behind_densify,
    densified,
    read_directly,
    sparse,
)


def floats(op, x):
    return [
        behind_densify(op, x),
        read_directly(op, x),
        op.FULLY_CONNECTED(op.RESHAPE(x, [4, 32]), sparse(8, 32, block=4), None),
        op.CONV_2D(x, densified(op, np.float32), BIAS, **WINDOW),
        op.CONV_2D(x, op.DEQUANTIZE(densified(op, np.int8)), BIAS, **WINDOW),
    ]


def integers(op, x):
    bias = Value.constant(np.arange(8, dtype=np.int32), quantization=Quantization.of(0.001))
    like = Value(DType.INT8, None, None, Quantization.of(0.2))
    return [
        op.CONV_2D(x, densified(op, np.int8), bias, like=like, **WINDOW),
        op.FULLY_CONNECTED(
            op.RESHAPE(x, [4, 32]), sparse(8, 32, dtype=np.int8, block=16), bias, like=like
        ),
    ]


def dynamic_range(op, x):
    return [
        op.CONV_2D(x, densified(op, np.int8), BIAS, **WINDOW),
        op.FULLY_CONNECTED(op.RESHAPE(x, [4, 32]), sparse(8, 32, dtype=np.int8, block=16), BIAS),
    ]


FLOATS, INTEGERS = build(floats, SHAPE), build(integers, tensor(SHAPE, DType.INT8, 0.05))


@pytest.mark.parametrize(
    ("target", "model", "tolerance"),
    [
        pytest.param("gpu", FLOATS, 1e-4, marks=pytest.mark.sweep),
        ("micro", FLOATS, 1e-4),
        ("micro", INTEGERS, 1),
    ],
    ids=["gpu", "micro", "micro-int8"],
)
def test_the_target_runs_them_densely(target, model, tolerance):
    after, inputs = run_passes(model, None, target)[0], random_inputs(model)
    results = run_in(target, after, inputs)
    assert "will run on the CPU" not in results.log
    for old, new in zip(run(model, inputs), results, strict=True):
        np.testing.assert_allclose(new, old, rtol=0, atol=tolerance)


def test_the_ethos_u_gets_dense_weights():
    assert not any(v.sparsity for v in load(run_passes(INTEGERS, None, "ethos-u55")[0]).main.values)


@pytest.mark.sweep
def test_sparse_dynamic_range_weights_are_verified():
    result = circlepass.optimize(build(dynamic_range, SHAPE), target="micro")
    verification = result.report.verification
    assert (verification.status, verification.warnings) == ("verified", [])
    assert not any(v.sparsity or v.is_quantized for v in load(result.data).main.values)


def test_they_stay_sparse_for_litert():
    assert ops_of(run_passes(FLOATS, None, "litert")[0])["DENSIFY"] == 3


@pytest.mark.sweep
def test_a_check_names_the_cause():
    pytest.importorskip("tflite_micro")
    model = build(read_directly, SHAPE)
    with pytest.raises(MismatchError, match="FULLY_CONNECTED with sparse weights"):
        circlepass.assert_parity(model, model, runtime="micro")
