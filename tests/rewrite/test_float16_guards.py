"""No default rewrite makes a model worse in float16, which XNNPACK's flags can force anywhere."""

import math

import numpy as np
import pytest
from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator, Options

from circlepass.formats import load, pack
from tests.support import SHARED, build, needs_shared, ops_of, run, run_passes, weights
from tests.support.parity import random_inputs
from tests.support.samples import with_metadata

ROWS = weights(1, 64, 32, seed=1)
NEAR_30 = np.float16(30 + ROWS)


def marked(data, mark=b"fp16accfp16"):
    return with_metadata(data, reduced_precision_support=mark)


def error_in_float16(data, inputs, by_channel=True):
    """The relative error of the worst channel, or of all. It is infinite if the model fails."""
    [expected], options = run(data, inputs, xnnpack=False), Options(HardwareAccelerator.CPU)
    options.cpu_options.xnnpack_flags = 7
    model = load(data)
    model.signatures = []  # The buffers then go in the graph's order.
    try:
        compiled = CompiledModel.from_buffer(pack(model).to_bytes(), options=options)
        sources, results = compiled.create_input_buffers(0), compiled.create_output_buffers(0)
        for buffer, array in zip(sources, inputs, strict=True):
            buffer.write(array)
        compiled.run_by_index(0, sources, results)
    except RuntimeError:
        return math.inf
    rows = expected.astype(float).reshape(-1, expected.shape[-1] if by_channel else 1)
    gaps = results[0].read(expected.size, np.float32).reshape(rows.shape) - rows
    errors = np.linalg.norm(gaps, axis=0) / np.linalg.norm(rows, axis=0)
    return np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max()


def dense(op, x, matrix):
    return op.FULLY_CONNECTED(x, np.float32(matrix), None, keep_num_dims=True)


def gelu(op, x):
    inner = op.MUL(op.ADD(x, op.MUL(op.MUL(op.MUL(x, x), x), 0.044715)), math.sqrt(2 / math.pi))
    return op.MUL(op.MUL(x, 0.5), op.ADD(op.TANH(inner), 1))


def linear_attention(op, x, scale=1.0):
    queries = op.MUL(op.TANH(x), scale)
    return op.BATCH_MATMUL(op.BATCH_MATMUL(queries, op.ABS(x), adj_y=True), op.RELU(x))


def masked_rows(op, x):
    keep = np.tri(64, dtype=bool) & (np.arange(64) > 0)[:, None]
    mask = np.where(keep, 0, -1e9)
    scores = op.ADD(op.BATCH_MATMUL(x, op.TANH(x), adj_y=True), mask)
    return op.SELECT_V2(keep, op.SOFTMAX(scores, beta=1.0), 0.0)


def gated(op, x):
    gate = op.REDUCE_MAX(x, [1], keep_dims=True)
    return op.MUL(op.MUL(op.SUB(op.TANH(op.ABS(x)), 0.9375), gate), 16)


OVERFLOWS = {
    "sum of a layer": (lambda op, x: op.SUM(dense(op, x, np.eye(32) / 64), [1]), 2000 + ROWS),
    "order of products": (
        lambda op, x: linear_attention(op, op.ABS(x), 2**-10),
        50 * weights(1, 256, 8),
    ),
}
"""These are kept from every file, since a phone's GPU computes in float16."""

LOSSES = {
    "gelu": (gelu, np.where(ROWS < -1, -1000, ROWS)),
    "small weights": (lambda op, x: dense(op, op.MUL(x, 2**-15), weights(32, 32) / 4), 8e3 * ROWS),
    "one small channel": (
        lambda op, x: op.MUL(dense(op, x, weights(32, 32) / 30), np.geomspace(1e-4, 1, 32)),
        1000 * ROWS,
    ),
    "offset": (lambda op, x: dense(op, op.SUB(op.RELU(x), 30), weights(32, 32) / 6), NEAR_30),
    "two shifts": (lambda op, x: op.ADD(op.MUL(op.SUB(op.RELU(x), 30), 1.3), 0.5), NEAR_30),
    "adj_x": (linear_attention, weights(1, 256, 8)),
    "constant operand": (
        lambda op, x: op.BATCH_MATMUL(
            op.SLICE(op.TANH(x), [0, 0, 0], [1, 2, 32]), dense(op, x, weights(32, 32)), adj_y=True
        ),
        weights(1, 512, 32),
    ),
    "gate": (gated, 4000 * ROWS),
    "masked rows": (masked_rows, ROWS / 3),
}


@pytest.mark.parametrize("name", OVERFLOWS | LOSSES)
def test_the_error_of_a_marked_file_does_not_grow(name):
    body, x = (OVERFLOWS | LOSSES)[name]
    data, inputs = marked(build(body, x.shape)), [np.float32(x)]
    before = error_in_float16(data, inputs)
    assert 1e-5 < before < 0.02
    for target in (None, "litert"):
        assert error_in_float16(run_passes(data, None, target)[0], inputs) <= 1.25 * before
    unmarked = run_passes(build(body, x.shape), None, "litert")[0]
    assert error_in_float16(unmarked, inputs) > 3 * before


@pytest.mark.parametrize("name", OVERFLOWS)
def test_no_new_step_overflows_with_no_target(name):
    body, x = OVERFLOWS[name]
    after, outcome = run_passes(build(body, x.shape))
    assert any("could overflow float16" in each.miss.reason for each in outcome.misses)
    assert error_in_float16(after, [np.float32(x)]) < 0.02


def test_no_new_constant_is_infinite_with_no_target():
    matrix = weights(64, 32)
    matrix[-1, -1] = 300

    def body(op, x):
        return op.MUL(dense(op, x, matrix), 256)

    data, inputs = build(body, ROWS.shape), [ROWS / 16]
    assert error_in_float16(run_passes(data)[0], inputs) < 0.02
    assert error_in_float16(run_passes(data, None, "litert")[0], inputs) == math.inf


def test_a_select_still_hides_the_nan_of_a_masked_row_with_no_target():
    assert error_in_float16(run_passes(build(masked_rows, ROWS.shape))[0], [ROWS / 3]) < 0.02


def test_harmless_rewrites_still_reach_a_marked_file():
    def body(op, x):
        normed = op.ADD(op.MUL(op.TANH(x), 1 + weights(32) / 8), weights(32) / 8)
        return op.SUM(dense(op, normed, weights(32, 32) / 6), [1])

    after = run_passes(marked(build(body, ROWS.shape)))[0]
    assert ops_of(after) == {"TANH": 1, "SUM": 1, "FULLY_CONNECTED": 1}
    assert error_in_float16(after, [ROWS]) < 0.1


def test_a_file_that_asks_for_sums_in_float32_is_not_marked():
    data = marked(build(gelu, ROWS.shape), b"fp16accfp32")
    assert ops_of(run_passes(data)[0]) == {"GELU": 1}


@needs_shared
@pytest.mark.parametrize("name", ["lt_timm_vit", "lt_fp16safe_variance", "literttorch_gpt2_eager"])
def test_marked_exports_get_no_worse(name):
    data = marked(next(SHARED.glob(f"models/*/{name}.tflite")).read_bytes())
    after, inputs = run_passes(data)[0], random_inputs(data)
    assert ops_of(after).total() < ops_of(data).total()
    old, new = (error_in_float16(each, inputs, by_channel=False) for each in (data, after))
    assert new <= 1.25 * old < 0.01
