"""No rewrite brings in a fault of CMSIS-NN, and `--target micro` removes each.

No package has those kernels, so the values come from tflite-micro's reference kernels.
"""

import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DType, Quantization, Value
from circlepass.targets import named_target
from circlepass.targets.micro.cmsis_nn import CMSIS_NN
from tests.support import build, ops_of, run_passes, tensor, weights
from tests.support.parity import interface, random_inputs
from tests.support.resizing import with_fixed_sizes
from tests.support.runtimes import run_all


def int8(*shape):
    return tensor(shape, DType.INT8, 0.05, -3)


def int16(*shape):
    return tensor(shape, DType.INT16, 1e-3)


def dense(op, x, scales=(0.002,), bias_type=None, **options):
    matrix = np.clip(40 * weights(4, 8), -127, 127).astype(np.int8)
    wide = bias_type or (DType.INT32 if x.dtype is DType.INT8 else DType.INT64)
    steps = Quantization.of(x.quantization.scale * scales)
    return op.FULLY_CONNECTED(
        x,
        op.constant(matrix, quantization=Quantization.of(scales)),
        op.constant([50, -70, 0, 9], wide, steps),
        like=Value(x.dtype, None, None, x.quantization),
        quantized_bias_type=bias_type or 0,
        **options,
    )


def product(op, a, b, **options):
    return op.BATCH_MATMUL(a, b, like=Value(a.dtype, None, None, a.quantization), **options)


def between_reshapes(op, x):
    return op.RESHAPE(dense(op, op.RESHAPE(x, [10, 8])), [2, 5, 4])


def shuffle(op, x):
    return op.RESHAPE(op.TRANSPOSE(op.RESHAPE(x, [1, 4, 4, 2, 6]), [0, 1, 2, 4, 3]), [1, 4, 4, 12])


BY_CHANNEL = 0.001, 0.002, 0.003, 0.0015
FAULTY = {
    "rows": (lambda op, x: dense(op, x, keep_num_dims=True), int8(2, 5, 8)),
    "one row": (lambda op, x: dense(op, x, keep_num_dims=True), int8(8)),
    "rank 5": (lambda op, x: dense(op, x, BY_CHANNEL, keep_num_dims=True), int8(2, 1, 3, 2, 8)),
    "int16": (lambda op, x: dense(op, x, BY_CHANNEL), int16(50, 8)),
    "int16 rows": (lambda op, x: dense(op, x, BY_CHANNEL, keep_num_dims=True), int16(2, 25, 8)),
    "stated bias": (lambda op, x: dense(op, x, BY_CHANNEL, DType.INT64), int16(50, 8)),
    "int32 bias": (lambda op, x: dense(op, x, BY_CHANNEL, DType.INT32), int16(50, 8)),
    "shuffle": (shuffle, int8(1, 4, 4, 12)),
    "transpose": (lambda op, x: op.TRANSPOSE(x, [4, 2, 0, 3, 1]), int8(2, 3, 2, 3, 4)),
    "product": (product, int8(1, 2, 3, 5, 8), int8(1, 2, 3, 8, 6)),
    "int16 product": (product, int16(2, 2, 3, 5, 2), int16(2, 2, 3, 2, 6)),
    "float product": (product, (2, 2, 3, 5, 8), (2, 2, 3, 8, 6)),
    "broadcast": (
        lambda op, a, b: product(op, a, b, adj_y=True),
        *(int8(2, 1, 3, 5, 8), int8(1, 2, 3, 6, 8)),
    ),
}


def faults(data):
    return [fault for node in load(data).nodes() if (fault := CMSIS_NN.fault(node))]


def test_micro_removes_each_fault_and_keeps_the_integers():
    jobs = []
    for name, case in FAULTY.items():
        data = build(*case)
        after = run_passes(data, None, "micro")[0]
        refusals = [*filter(None, map(named_target("micro").unsupported, load(data).nodes()))]
        assert len(refusals) == 1 and "CMSIS-NN (untested by CI)" in refusals[0], name
        assert not any(map(named_target("micro").fault, load(after).nodes())), name
        assert interface(after) == interface(data)
        assert run_passes(after, None, "micro")[0] == after, name
        jobs += [(each, random_inputs(data)) for each in (data, after)]
    found = run_all("micro", jobs)
    for name, [old], [new] in zip(FAULTY, found[::2], found[1::2], strict=True):
        assert np.unique(old).size > 2, name
        np.testing.assert_array_equal(new, old, name)


@pytest.mark.parametrize("target", [None, "micro"])
def test_a_layer_keeps_the_reshapes_that_give_it_rank_2(target):
    data = with_fixed_sizes(build(between_reshapes, int8(2, 5, 8)))
    assert faults(run_passes(data, None, "litert")[0])
    assert not faults(run_passes(data, None, target)[0])


@pytest.mark.parametrize("name", ["rows", "int16"])
def test_a_layer_that_the_npu_runs_stays(name):
    data = build(*FAULTY[name])
    assert ops_of(run_passes(data, None, "ethos-u55")[0]) == {"FULLY_CONNECTED": 1}


@pytest.mark.parametrize("name", ["transpose", "product"])
def test_what_an_npu_leaves_to_the_cpu_has_no_fault(name):
    npu = named_target("ethos-u55")
    after = run_passes(build(*FAULTY[name]), None, npu.name)[0]
    assert not any(npu.unsupported(node) and CMSIS_NN.fault(node) for node in load(after).nodes())
