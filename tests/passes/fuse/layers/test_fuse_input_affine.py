import numpy as np
import pytest

from circlepass.ir import Padding
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, run_passes, weights
from tests.support.layers import RELU, C, fc, half, int8

ADD, MUL = "fuse_add_to_fullyconnected_bias", "fuse_mul_to_fullyconnected_weights"
S, T = weights(C, seed=1), weights(C, seed=2)
ROWS = (2, 3, C)


@pytest.mark.parametrize("shape", [ROWS, (-1, C)])
@pytest.mark.parametrize("constant", [S, S.reshape(1, C), [1.5]])
@pytest.mark.parametrize("step", ["ADD", "SUB", "MUL", "DIV"])
def test_each_step_moves_into_the_layer(step, constant, shape):
    data = build(lambda op, x: fc(op, op.call(step, x, constant), **RELU), shape)
    if step in ("ADD", "SUB"):  # The second computes the bias.
        assert_fires(data, ADD, {"FULLY_CONNECTED": 2}, target="litert")
    else:
        assert_fires(data, MUL, {"FULLY_CONNECTED": 1})


@pytest.mark.parametrize("format", ["tflite", "circle"])
def test_by_default_both_move_into_every_reader(format):
    def body(op, x):
        y = op.ADD(op.MUL(x, S), T)
        return fc(op, y), fc(op, y, seed=1, bias=False), fc(op, y, seed=2, keep_num_dims=False)

    assert_fires(build(body, ROWS, format=format), None, {"FULLY_CONNECTED": 3})


def test_float16_weights_take_a_shift():
    data = build(lambda op, x: fc(op, op.ADD(x, T), half), ROWS)
    assert_fires(data, ADD, {"DEQUANTIZE": 1, "FULLY_CONNECTED": 1})


def test_a_dynamic_range_layer_keeps_the_codes_of_its_input():
    def model(step, constant):
        return build(lambda op, x: fc(op, op.call(step, x, constant), int8), ROWS)

    assert_fires(model("MUL", 0.25), MUL, {"FULLY_CONNECTED": 1})
    for step, constant in (("MUL", S), ("MUL", 0.3), ("MUL", -2), ("ADD", 1)):
        assert_stays(model(step, constant), [ADD, MUL], "quantized")


def test_large_weights_are_copied_only_on_request():
    matrix = np.ones((1025, 1024), np.float32)
    data = build(lambda op, x: op.FULLY_CONNECTED(op.MUL(x, 3), matrix, None), (1, 1024))
    assert_stays(data, None, SILENT)
    assert ops_of(run_passes(data, MUL)[0]) == {"FULLY_CONNECTED": 1}


STAYING = {
    "flattened rows": (
        lambda op, x, step: fc(op, step(x, S[:2]), keep_num_dims=False),
        (3, 2, 2),
        SILENT,
    ),
    "a broadcast input": (lambda op, x, step: fc(op, step(x, S)), (3, 1), "broadcasts"),
    "an input that may be broadcast": (
        lambda op, x, step: fc(op, step(x, S)),
        (3, -1),
        "broadcasts",
    ),
    "a constant for each row": (
        lambda op, x, step: fc(op, step(x, S[:, None])),
        (C, C),
        "does not follow the channels",
    ),
    "a higher rank": (
        lambda op, x, step: fc(op, step(x, S[None, None])),
        (3, C),
        "raises the rank",
    ),
    "an activation": (lambda op, x, step: fc(op, step(x, S, **RELU)), ROWS, SILENT),
    "another user": (lambda op, x, step: (fc(op, y := step(x, S)), op.TANH(y)), ROWS, SILENT),
    "an output": (lambda op, x, step: (fc(op, y := step(x, S)), y), ROWS, SILENT),
}


@pytest.mark.parametrize("step", ["ADD", "MUL"])
@pytest.mark.parametrize("case", STAYING)
def test_what_must_stay(case, step):
    body, shape, because = STAYING[case]
    assert_stays(build(lambda op, x: body(op, x, getattr(op, step)), shape), [ADD, MUL], because)


@pytest.mark.parametrize(("step", "because"), [("ADD", "lose digits"), ("MUL", "requantize")])
def test_a_huge_constant_stays(step, because):
    assert_stays(build(lambda op, x: fc(op, op.call(step, x, -1e30)), ROWS), [ADD, MUL], because)


def test_a_shift_that_centres_large_inputs_stays():
    assert_stays(build(lambda op, x: fc(op, op.SUB(x, 1000)), ROWS), ADD, "lose digits")


def convolved(side, padding):
    def body(op, x):
        x = op.ADD(op.MUL(x, weights(4)), weights(4, seed=1))
        options = {"padding": padding, "stride_h": 2, "stride_w": 1}
        return op.CONV_2D(x, weights(3, side, side, 4), weights(3), **options)

    return build(body, (2, 5, 5, 4))


def test_a_convolution_takes_a_scale_and_unless_it_pads_a_shift():
    for side, padding in ((1, Padding.SAME), (3, Padding.VALID)):
        assert_fires(convolved(side, padding), None, {"CONV_2D": 1})
    assert_stays(convolved(3, Padding.SAME), "fuse_add_to_conv_bias", "padding")
