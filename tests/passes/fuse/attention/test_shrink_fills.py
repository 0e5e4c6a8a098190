import numpy as np
import pytest

import circlepass
from circlepass.formats import load
from circlepass.ir import DType
from circlepass.passes.common.low_rank import cast
from tests.support import SILENT, assert_stays, build, ops_of, run_passes, tensor, weights
from tests.support.parity import run

NAME = "shrink_mask_fills"
SCORES, MASK = (1, 2, 6, 6), tensor((1, 1, 1, 6), DType.INT32)
CAUSAL = np.tril(np.ones((1, 1, 6, 6), np.float32))
LOWEST = float(np.finfo(np.float32).min)
INPUTS = [weights(*SCORES), np.array([1, 1, 0, 1, 0, 0], np.int32).reshape(MASK.shape)]


def kept(op, m):
    return cast(op, m, DType.FLOAT32)


def dropped(op, m, fill):
    return op.MUL(op.SUB(1, kept(op, m)), fill)


def limits(op, m, where_kept):
    return op.SELECT_V2(op.GREATER(m, 0), where_kept, -1e9)


MASKS = {
    "added": lambda op, s, m: op.ADD(s, dropped(op, m, -1e4)),
    "subtracted": lambda op, s, m: op.SUB(s, op.RESHAPE(dropped(op, m, 1e30), [1, 6])),
    "multiplied out": lambda op, s, m: op.ADD(s, op.SUB(op.MUL(kept(op, m), 1e4), 1e4)),
    "shifted back": lambda op, s, m: op.SUB(op.ADD(s, op.MUL(kept(op, m), 1e3)), 1e3),
    "chosen": lambda op, s, m: op.ADD(s, op.SELECT_V2(op.GREATER(m, 0), 0.0, -np.inf)),
    "stored": lambda op, s, m: op.ADD(s, weights(*SCORES, seed=1) - 100 * (1 - CAUSAL) * 2),
    "beside a bias": lambda op, s, m: op.ADD(s, op.ADD(dropped(op, m, -1e9), weights(2, 6, 6))),
    "gated": lambda op, s, m: op.SUB(op.MUL(s, CAUSAL), 1e4 * (1 - CAUSAL)),
    "selected": lambda op, s, m: op.SELECT_V2(op.GREATER(m, 0), s, LOWEST),
    "deselected": lambda op, s, m: op.SELECT_V2(op.EQUAL(m, 0), -1e9, s),
    "capped": lambda op, s, m: op.MINIMUM(s, np.where(CAUSAL, np.inf, LOWEST).astype("f")),
    "clamped": lambda op, s, m: op.MINIMUM(
        op.MAXIMUM(s, limits(op, m, -np.inf)), limits(op, m, np.inf)
    ),
    "scaled after": lambda op, s, m: op.MUL(op.ADD(op.MUL(s, 8), dropped(op, m, -1e4)), 1 / 8),
    "twice": lambda op, s, m: op.ADD(op.ADD(s, dropped(op, m, -1e4)), -1e4 * (1 - CAUSAL)),
}


def attention(mask, beta=1.0):
    return build(lambda op, s, m: op.SOFTMAX(mask(op, op.TANH(s), m), beta=beta), SCORES, MASK)


def largest_number(data):
    values = [each for each in load(data).main.values if each.is_const and each.dtype.is_float]
    return max(np.abs(each.const).max() for each in values)


@pytest.mark.parametrize("target", [None, "ethos-u55"])
@pytest.mark.parametrize("name", MASKS)
def test_the_fill_shrinks_and_still_masks(name, target):
    data = attention(MASKS[name])
    after = run_passes(data, NAME, target)[0]
    assert largest_number(after) == (96 if name == "scaled after" else 12)
    np.testing.assert_allclose(run(after, INPUTS), run(data, INPUTS), atol=1 / 2048)
    assert run_passes(after, NAME, target)[0] == after


def test_a_low_beta_and_a_long_row_need_a_deeper_fill():
    assert largest_number(run_passes(attention(MASKS["added"], 0.5), NAME)[0]) == 24
    fills = np.where(np.arange(4096), -1e4, 0).astype("f")
    data = build(lambda op, s: op.SOFTMAX(op.ADD(s, fills), beta=1.0), (1, 4096))
    [shares] = run(run_passes(data, NAME)[0], [np.zeros((1, 4096), "f")])
    assert 1 / 2048 < shares[0, 1:].sum() < 1 / 512


def test_layers_share_the_new_mask_and_other_readers_keep_the_old():
    def layers(op, s, m):
        mask = dropped(op, m, -1e4)
        for _ in range(3):
            s = op.SOFTMAX(op.ADD(op.TANH(s), mask), beta=1.0)
        return [s, op.ABS(mask)]

    after = run_passes(build(layers, SCORES, MASK), NAME)[0]
    assert ops_of(after)["MUL"] == 2
    assert run(after, INPUTS)[1].max() == 1e4


@pytest.mark.parametrize(
    "body",
    [
        lambda op, s, m: op.SOFTMAX(op.ADD(s, dropped(op, m, -50)), beta=1.0),
        lambda op, s, m: op.SOFTMAX(op.MUL(op.ADD(s, dropped(op, m, -1e4)), -1), beta=1.0),
        lambda op, s, m: [y := op.ADD(s, dropped(op, m, -1e4)), op.SOFTMAX(y, beta=1.0)],
        lambda op, s, m: op.SOFTMAX(op.MINIMUM(s, np.where(CAUSAL, 1, -1e4).astype("f")), beta=1.0),
        lambda op, s, m: op.TANH(op.ADD(s, dropped(op, m, -1e4))),
    ],
    ids=["a bias", "negated", "scores that are an output", "a real cap", "no softmax"],
)
def test_other_large_numbers_stay(body):
    assert_stays(build(body, SCORES, MASK), NAME, SILENT)


def test_it_is_suggested_for_an_integer_target_and_runs_only_on_request():
    def notes(**options):
        result = circlepass.optimize(attention(MASKS["selected"]), verify=False, **options)
        assert largest_number(result.data) < np.inf or "target" not in options
        return " ".join(result.report.notes)

    assert f"--also {NAME}" in notes(target="ethos-u55")
    assert NAME not in notes()
    named = notes(target="ethos-u55", also=[NAME])
    assert f"{NAME} is lossy" in named and f"--also {NAME}" not in named
