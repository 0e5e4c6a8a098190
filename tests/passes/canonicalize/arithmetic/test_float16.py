"""The forms for a GPU in float16 keep what was exact in float32."""

import numpy as np
import pytest

from circlepass.ir import DType
from circlepass.passes.common.low_rank import cast
from tests.support import assert_fires, assert_stays, build, run, run_passes

ONES = np.tri(42, 41, -1, np.float32)
"""Row n holds n ones."""


def far_away(op, half):
    for _ in range(20):
        half = op.ABS(op.NEG(half))
    return op.FLOOR(half)


STEPS = {
    "cast": lambda op, half: cast(op, half, DType.INT32),
    "floor of a choice": lambda op, half: op.FLOOR(op.SELECT_V2(np.ones(42, bool), half, 0.0)),
    "floor of a maximum": lambda op, half: op.FLOOR(op.REDUCE_MAX(op.RESHAPE(half, [42, 1]), [1])),
    "far away": far_away,
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_half_of_a_count_stays_exact(step):
    data = build(lambda op, x: step(op, op.DIV(op.SUM(x, [1]), 2)), ONES.shape)
    assert_stays(data, "keep_sums_in_float16", "needs its last bits", target="gpu")
    [halves] = run(run_passes(data, None, "gpu")[0], [ONES])
    assert halves.tolist() == [n // 2 for n in range(42)]


def test_a_length_that_is_compared_stays_exact():
    points = np.array([[3, 4], [5, 12], [8, 15], [7, 24], [20, 21], [12, 35], [9, 40]], np.float32)
    lengths = np.array([5, 13, 17, 25, 29, 37, 41], np.float32)

    def length(op, x):
        return op.SQRT(op.SUM(op.SQUARE(x), [1]))

    assert_fires(build(length, points.shape), "keep_norms_in_float16", target="gpu")
    data = build(lambda op, x: op.EQUAL(length(op, x), lengths), points.shape)
    assert_stays(data, "keep_norms_in_float16", "needs its last bits", target="gpu")
    assert run(run_passes(data, None, "gpu")[0], [points], xnnpack=False)[0].all()


@pytest.mark.parametrize("beta", [2.0, 0.3, 0.25])
def test_a_softmax_with_a_beta_keeps_masked_rows_and_large_offsets(beta):
    steps = np.arange(4.0)
    scores = np.array([steps, steps + 1e7, [np.finfo(np.float32).min] * 4], np.float32)
    data = build(lambda op, x: op.SOFTMAX(x, beta=beta), scores.shape)
    after = assert_fires(data, None, target="gpu")
    shares = np.exp(beta * steps) / np.exp(beta * steps).sum()
    np.testing.assert_allclose(run(after, [scores])[0], [shares, shares, [0.25] * 4], rtol=1e-5)
