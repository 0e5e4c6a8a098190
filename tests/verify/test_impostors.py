"""Faults that a plain comparison of outputs would miss."""

import warnings

import numpy as np
import pytest

import circlepass
from circlepass import MismatchError, assert_parity
from circlepass.ir import DType, Quantization
from circlepass.patterns import Pattern, ops
from tests.support import SHARED, build, needs_shared, tensor, weights
from tests.support.command import invoke, refusal
from tests.support.models import graph_of, shared_paths
from tests.support.samples import SHAPE


def least_likely_class(op, x, wrong):
    scores = op.FULLY_CONNECTED(x, weights(5, 8), None)
    return op.call("ARG_MIN" if wrong else "ARG_MAX", scores, 1, output_type=DType.INT32)


def same_label_from_other_scores(op, x, wrong):
    bias = np.float32([500, 0, 0, 0, 0])
    scores = op.FULLY_CONNECTED(x, weights(5, 8, seed=wrong), bias)
    return op.ARG_MAX(scores, 1, output_type=DType.INT32)


def one_layer_of_twelve(op, x, wrong):
    for seed in range(12):
        codes = np.clip(40 * weights(8, 8, seed=seed), -127, 127).astype(np.int8)
        scale = Quantization.of(0.03 if wrong and seed == 1 else 0.02)
        x = op.TANH(op.FULLY_CONNECTED(x, op.constant(codes, quantization=scale), None))
    return x


def sign_beside_noise(op, x, wrong):
    noise = op.RANDOM_STANDARD_NORMAL(SHAPE, like=x)
    return op.ADD(op.MUL(x, -0.01 if wrong else 0.01), noise)


def fault_beside_float16(op, x, wrong):
    y = op.ADD(x, op.DEQUANTIZE(weights(8).astype(np.float16)))
    return op.MUL(y, 1.001 if wrong else 1.0)


def off_by_a_step(op, x, wrong):
    codes = tensor(SHAPE, DType.INT8, 0.05)
    offset = op.constant(np.int8(3 + wrong), quantization=codes.quantization)
    return op.DEQUANTIZE(op.ADD(op.QUANTIZE(x, like=codes), offset, like=codes))


def scaled_within_a_step(op, x, wrong):
    wide = op.QUANTIZE(op.TILE(x, [8, 32]), like=tensor([16, 256], DType.INT8, 0.01))
    shares = tensor([16, 256], DType.INT8, 1 / 256, -128)
    return op.SOFTMAX(wide, beta=1.1 if wrong else 1.0, like=shares)


def one_code_of_a_weight(op, x, wrong):
    codes = np.clip(40 * weights(8, 8), -100, 100).astype(np.int8)
    codes[3, 3] += wrong
    x = op.QUANTIZE(op.TILE(x, [32, 1]), like=tensor([64, 8], DType.INT8, 0.03))
    kernel = op.constant(codes, quantization=Quantization.of(0.01))
    return op.FULLY_CONNECTED(x, kernel, None, like=tensor([64, 8], DType.INT8, 0.05))


def mask_that_hides_all(op, x, wrong):
    mask = op.CAST(op.GREATER(x, 0), like=x)
    fill = op.MUL(op.SUB(1.01 if wrong else 1.0, mask), np.finfo(np.float32).min)
    return op.SOFTMAX(op.ADD(op.SIN(x), fill), beta=1.0)


def behind_a_clamp(op, x, wrong):
    return op.RELU6(op.ADD(op.MUL(op.TANH(x), 1 + wrong), 100))


def in_a_loop_never_entered(op, x, wrong):
    return never_entered(op, x, lambda op, x: op.NEG(x) if wrong else op.TANH(x))


def never_entered(op, x, body):
    never = graph_of(lambda op, x: op.GREATER(op.SUM(x, [0, 1]), 1e30), SHAPE)
    return op.WHILE(x, like=x, cond_subgraph=never, body_subgraph=graph_of(body, SHAPE))


def late_in_a_delay_line(op, x, wrong):
    """What goes in comes out 500 calls later."""
    line = tensor([1000, 8])
    handle = op.VAR_HANDLE(shared_name="line", like=tensor([], DType.RESOURCE))
    start = graph_of(zeroed)
    op.node("CALL_ONCE", [], {"init_subgraph": start}, like=[])
    old = op.READ_VARIABLE(handle, like=line)
    new = op.CONCATENATION(op.SLICE(old, [2, 0], [998, 8]), op.MUL(x, 1 + wrong), axis=0)
    op.node("ASSIGN_VARIABLE", [handle, new], like=[])
    return op.ADD(op.SLICE(old, [0, 0], SHAPE), x)


def zeroed(op):
    handle = op.VAR_HANDLE(shared_name="line", like=tensor([], DType.RESOURCE))
    op.node("ASSIGN_VARIABLE", [handle, np.zeros((1000, 8), np.float32)], like=[])
    return []


@pytest.mark.parametrize(
    "body",
    [
        least_likely_class,
        same_label_from_other_scores,
        one_layer_of_twelve,
        sign_beside_noise,
        fault_beside_float16,
        off_by_a_step,
        scaled_within_a_step,
        one_code_of_a_weight,
        mask_that_hides_all,
        in_a_loop_never_entered,
        late_in_a_delay_line,
    ],
)
def test_an_impostor_is_refused_and_a_true_copy_is_not(body):
    right, wrong = (build(lambda op, x, n=n: body(op, x, n), SHAPE) for n in (0, 1))
    assert_parity(right, right, strict=True)
    with pytest.raises(MismatchError) as error:
        assert_parity(right, wrong)
    assert "could not be shown" not in str(error.value)


def test_a_difference_that_no_output_can_show_is_not_called_verified():
    right, wrong = (build(lambda op, x, n=n: behind_a_clamp(op, x, n), SHAPE) for n in (0, 1))
    with pytest.raises(MismatchError):
        assert_parity(right, wrong)


class Wrong(Pattern):
    def pattern(self, x):
        return ops.TANH(x)

    def replacement(self, op, x):
        return op.NEG(x)


def nothing_selected(op, x):
    places = op.WHERE(op.GREATER(x, 1e9), like=tensor([-1, 2], DType.INT64))
    return op.TANH(op.GATHER_ND(x, places, like=tensor([-1])))


@pytest.mark.parametrize(
    "body",
    [
        lambda op, x: op.TANH(op.SQRT(op.SUB(op.COS(x), 2))),
        lambda op, x: op.TANH(op.RELU(op.SUB(op.COS(x), 2))),
        lambda op, x: op.RELU6(op.ADD(op.TANH(x), 100)),
        lambda op, x: never_entered(op, x, lambda op, x: op.TANH(x)),
        nothing_selected,
    ],
    ids=["all NaN", "constant after a clamp", "before a clamp", "loop never entered", "empty"],
)
def test_a_wrong_rule_that_the_inputs_do_not_reach_is_not_verified(body):
    assert outcome(build(body, SHAPE), [Wrong]) in ("mismatch", "partly_verified")
    assert outcome(build(body, SHAPE), [Wrong], strict=True) == "mismatch"


def outcome(source, passes, **keywords):
    try:
        return circlepass.optimize(source, passes, **keywords).report.verification.status
    except MismatchError:
        return "mismatch"


IMPOSTORS = SHARED / "models/impostors"


@pytest.mark.parametrize(
    "first", shared_paths("models/impostors/*.a.tflite"), ids=lambda path: path.name
)
@pytest.mark.sweep
def test_shared_pairs(first):
    second = first.with_name(first.name.replace(".a.", ".b."))
    refusal("verify", "--strict", first, second, status=1)
    with warnings.catch_warnings(), pytest.raises((MismatchError, UserWarning)):
        warnings.simplefilter("error")
        assert_parity(first, second)


@needs_shared
@pytest.mark.parametrize("name", ["branch-never-taken", "nothing-detected", "only-nan"])
def test_shared_hiding_places(name, tmp_path):
    plugin = "--plugin", IMPOSTORS / "wrong_pass.py", "--pass", "wrong"
    result = invoke("run", IMPOSTORS / f"{name}.tflite", "-o", tmp_path, *plugin, status=1)
    assert "by wrong" in result.stderr
    assert not list(tmp_path.iterdir())
