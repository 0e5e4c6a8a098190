import numpy as np
import pytest

import circlepass
from circlepass.formats import load
from circlepass.ir import Buffer, DType, Quantization, Value
from tests.passes.legalize.test_unroll_lstm import lstm
from tests.support import SHARED, assert_stays, build, needs_shared, ops_of, tensor, weights
from tests.support.kernels import WINDOW
from tests.support.parity import random_inputs, run
from tests.support.runtimes import Refused, run_all, run_in


def quantized(op, *shape, axis=0, dtype=DType.INT8, zero_point=0):
    top = 7 if dtype is DType.INT4 else 127
    codes = np.clip(np.rint(weights(*shape) * top / 2), -top, top).astype(np.int8)
    scales = np.linspace(0.2, 2, 1 if axis is None else shape[axis]) / top
    if dtype is DType.INT4:
        codes = codes.reshape(-1)[::2] & 15 | codes.reshape(-1)[1::2] << 4
    scheme = Quantization.of(scales, zero_point, axis or 0)
    return Value(dtype, shape, None, scheme, Buffer.of(codes))


def dense(bias=True, keep_num_dims=False, **stored):
    return lambda op, x: op.FULLY_CONNECTED(
        *(x, quantized(op, 6, 8, **stored), weights(6) if bias else None),
        fused_activation_function=1,
        keep_num_dims=keep_num_dims,
        asymmetric_quantize_inputs=True,
    )


def product(adj_y):
    return lambda op, x: op.BATCH_MATMUL(x, quantized(op, 8, 8, axis=int(not adj_y)), adj_y=adj_y)


def lookup(op, ids):
    return op.EMBEDDING_LOOKUP(ids, quantized(op, 4, 8), like=tensor([5, 8]))


def gates(op, numbers):
    if numbers.ndim == 1:
        return numbers
    return op.constant(np.rint(30 * numbers), DType.INT8, Quantization.of(0.01))


def convolution(name, *shape, axis, **options):
    options |= WINDOW
    return lambda op, x: op.call(name, x, quantized(op, *shape, axis=axis), weights(4), **options)


def halves(op, x):
    stored = [op.DEQUANTIZE(np.float16(each)) for each in (weights(200, 64), weights(200))]
    return op.FULLY_CONNECTED(x, *stored)


REFUSED = {
    "dense": build(dense(), (3, 8)),
    "one scale": build(dense(axis=None), (3, 8)),
    "4 bits": build(dense(dtype=DType.INT4), (3, 8)),
    "product": build(product(adj_y=False), (2, 3, 8)),
    "convolution": build(convolution("CONV_2D", 4, 2, 2, 4, axis=0), (1, 4, 4, 4)),
    "depthwise": build(
        convolution("DEPTHWISE_CONV_2D", 1, 2, 2, 4, axis=3, depth_multiplier=1), (1, 4, 4, 4)
    ),
    "lstm": lstm(store=gates),
    "float16": build(halves, (1, 64)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_weights_become_floats_and_nothing_else_changes(name):
    result = circlepass.optimize(REFUSED[name], target="micro")
    assert result.report.verification.status == "verified"
    assert result.report.rewrites_by_pass.keys() == {"dequantize_weights"}
    assert {value.dtype for value in load(result.data).main.values if value} == {DType.FLOAT32}
    assert ops_of(result.data).total() == 1


def test_micro_runs_only_the_results():
    jobs = [(data, random_inputs(data)) for data in REFUSED.values()]
    results = [(circlepass.optimize(data, None, False, target="micro").data, x) for data, x in jobs]
    found = zip(REFUSED, jobs, run_all("micro", jobs), run_all("micro", results), strict=True)
    for name, job, before, after in found:
        [expected] = run(*job)
        close = pytest.approx(expected, abs=0.03 * float(np.abs(expected).max()))
        assert isinstance(before, Refused) or before[0] != close, name
        assert not isinstance(after, Refused), f"{name}: {after}"
        assert after[0] == close, name


def test_onert_takes_4_bit_weights_only_widened():
    data = build(dense(dtype=DType.INT4, axis=None), (3, 8))
    result, inputs = circlepass.optimize(data, target="onert", verify=False), random_inputs(data)
    assert result.report.rewrites_by_pass.keys() == {"widen_weights"}
    before, after = run_all("onert", [(data, inputs), (result.data, inputs)])
    assert isinstance(before, Refused)
    [expected] = run(data, inputs)
    np.testing.assert_allclose(after[0], expected, 0, 0.03 * np.abs(expected).max())


def test_the_report_says_how_much_the_file_grew():
    data = build(lambda op, x: op.FULLY_CONNECTED(x, quantized(op, 256, 256), None), (1, 256))
    result = circlepass.optimize(data, target="micro", verify=False)
    growth, factor = len(result.data) - len(data), len(result.data) / len(data)
    assert result.report.notes == [
        f"With dequantize_weights, the file grew by {growth:,} bytes, "
        f"to {factor:.1f} times its size."
    ]


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_with_no_target_weights_stay(format):
    for model in ((dense(), (3, 8)), (halves, (1, 64))):
        passes = circlepass.optimize(build(*model, format=format)).report.rewrites_by_pass
        # onert runs a layer once its weights have one scale, which leaves them as they are.
        assert passes.keys() <= ({"move_weight_scales"} if format == "circle" else set())


def test_weights_stay_where_they_are_not_the_obstacle():
    data = build(product(adj_y=False), (1, 1, 1, 2, 3, 8))
    assert_stays(data, "dequantize_weights", "other weights would not help", target="micro")


def test_scales_stay_with_weights_that_have_a_zero_point():
    assert_stays(build(dense(zero_point=3), (3, 8)), "move_weight_scales", "just a scale")


@needs_shared
def test_the_reported_model_runs_in_micro():
    data = (SHARED / "models/reports/R37-hybrid-convolution.tflite").read_bytes()
    result, inputs = circlepass.optimize(data, target="micro"), random_inputs(data)
    assert result.report.verification.status == "verified"
    np.testing.assert_allclose(run_in("micro", result.data, inputs), run(data, inputs), atol=2e-3)
