import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import Activation, DType, Quantization
from tests.support import (
    SILENT,
    assert_fires,
    assert_stays,
    build,
    ops_of,
    run,
    run_passes,
    tensor,
    weights,
)
from tests.support.layers import (
    IMAGE,
    RELU,
    STRIDES,
    C,
    conv,
    dwconv,
    fc,
    half,
    int8,
    tconv,
    unpacked_int8,
)

S, T = weights(C, seed=1) * np.float32([1, -1, 1, -1]), weights(C, seed=2)
LAYERS = {
    conv: ("CONV_2D", "conv", "conv"),
    dwconv: ("DEPTHWISE_CONV_2D", "dwconv", "dwconv"),
    tconv: ("TRANSPOSE_CONV", "tconv", "tconv"),
    fc: ("FULLY_CONNECTED", "fully_connected", "fullyconnected"),
}
ADDS = [f"fuse_add_with_{name}" for _, name, _ in LAYERS.values()]
MULS = [f"fuse_mul_with_{name}" for _, _, name in LAYERS.values()]
NORMS = [f"fuse_batchnorm_with_{name}" for name in ("conv", "dwconv", "tconv")]
ALL = ADDS + MULS + NORMS


def batchnorm(op, y, **options):
    return op.ADD(op.MUL(y, S), T.reshape(1, 1, 1, C), **options)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    ("kind", "step"),
    [
        ("add", lambda op, y: op.ADD(T, y)),
        ("add", lambda op, y: op.SUB(y, 0.5)),
        ("add", lambda op, y: op.SUB(T, y)),
        ("mul", lambda op, y: op.MUL(S.reshape(1, 1, C), y)),
        ("mul", lambda op, y: op.DIV(y, S)),
    ],
)
def test_each_step_folds_into_each_layer(layer, kind, step):
    name, added, multiplied = LAYERS[layer]
    data = build(lambda op, x: step(op, layer(op, x)), IMAGE)
    assert_fires(data, f"fuse_{kind}_with_{added if kind == 'add' else multiplied}", {name: 1})
    assert_stays(data, NORMS + (MULS if kind == "add" else ADDS), SILENT)


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize("layer", [conv, dwconv, tconv])
def test_a_batch_norm_folds_with_its_activation(layer, format):
    name, suffix, _ = LAYERS[layer]
    data = build(lambda op, x: batchnorm(op, layer(op, x), **RELU), IMAGE, format=format)
    separate = {"RELU": 1} if layer is tconv else {}
    assert_fires(data, f"fuse_batchnorm_with_{suffix}", {name: 1} | separate)


def test_a_batch_norm_in_four_steps_on_dynamic_sizes():
    def body(op, x):
        return batchnorm(op, op.DIV(op.SUB(conv(op, x), S), np.abs(T) + 1))

    assert_fires(build(body, (-1, -1, -1, C)), "fuse_batchnorm_with_conv", {"CONV_2D": 1})


def test_a_depth_multiplier():
    def body(op, x):
        return op.ADD(op.MUL(dwconv(op, x, multiplier=2), weights(2 * C)), weights(2 * C, seed=1))

    assert_fires(build(body, IMAGE), "fuse_batchnorm_with_dwconv", {"DEPTHWISE_CONV_2D": 1})


@pytest.mark.parametrize("step", ["ADD", "MUL"])
def test_an_absent_bias(step):
    data = build(lambda op, x: op.call(step, fc(op, x, bias=False), S), IMAGE)
    (layer,) = load(assert_fires(data, ALL)).main.nodes
    assert bool(layer.input(2)) == (step == "ADD")


@pytest.mark.parametrize("layer", [conv, dwconv, fc])
@pytest.mark.parametrize("store", [int8, unpacked_int8])
def test_int8_weights_stay_int8_under_factors_of_either_sign(layer, store):
    assert S.min() < 0 < S.max()
    after = assert_fires(build(lambda op, x: batchnorm(op, layer(op, x, store)), IMAGE), ALL)
    assert not ops_of(after).keys() & {"ADD", "MUL"}
    assert any(value.dtype is DType.INT8 for value in load(after).main.values)


def test_one_scale_for_all_weights_takes_only_one_factor():
    def model(factor):
        return build(
            lambda op, x: op.MUL(fc(op, x, lambda op, w: int8(op, w, None)), factor), IMAGE
        )

    assert_fires(model(3.0), ALL, {"FULLY_CONNECTED": 1})
    assert_stays(model(S), ALL, "one scale for each factor")


def test_float16_weights_are_neither_widened_nor_rounded_again():
    def model(step, constant):
        def body(op, x):
            return op.call(step, op.FULLY_CONNECTED(x, half(op, weights(64, 64)), None), constant)

        return build(body, (2, 64))

    assert_fires(model("MUL", 2.0), ALL, {"DEQUANTIZE": 1, "FULLY_CONNECTED": 1})
    assert_fires(model("ADD", weights(64)), ALL, {"DEQUANTIZE": 1, "FULLY_CONNECTED": 1})
    assert_stays(model("MUL", 0.3), ALL, "float16")


def test_the_channels_are_followed_through_reshapes_and_transposes():
    def body(op, x):
        moved = op.RESHAPE(op.TRANSPOSE(conv(op, x), [0, 3, 1, 2]), [2, C, 16])
        return op.ADD(op.MUL(moved, S.reshape(C, 1)), T.reshape(1, C, 1), **RELU)

    assert_fires(build(body, IMAGE), ALL, {"CONV_2D": 1, "TRANSPOSE": 1, "RESHAPE": 1})


@pytest.mark.parametrize("step", ["ADD", "MUL"])
def test_a_constant_of_higher_rank_leaves_a_reshape(step):
    data = build(lambda op, x: op.call(step, fc(op, x), S.reshape(1, 1, C)), (3, C))
    assert_fires(data, ALL, {"FULLY_CONNECTED": 1, "RESHAPE": 1})


def test_shared_weights_are_not_changed_for_the_other_layer():
    def body(op, x):
        matrix, bias = op.constant(weights(C, C)), op.constant(T)
        return op.MUL(op.FULLY_CONNECTED(x, matrix, bias), S), op.FULLY_CONNECTED(x, matrix, bias)

    assert_fires(build(body, (3, C)), ALL, {"FULLY_CONNECTED": 2})


STAYING = {
    "across a RELU": (lambda op, x: batchnorm(op, conv(op, x, **RELU)), "fused RELU"),
    "an addend for each row": (lambda op, x: op.ADD(fc(op, x), weights(4, 4, C)), SILENT),
    "a vector along the width": (
        lambda op, x: op.MUL(conv(op, x), S.reshape(C, 1)),
        "does not follow the channels",
    ),
    "transposed channels": (
        lambda op, x: op.MUL(op.TRANSPOSE(conv(op, x), [0, 3, 1, 2]), S),
        "does not follow the channels",
    ),
    "regrouped channels": (
        lambda op, x: op.MUL(op.RESHAPE(fc(op, x), [-1, C, 2]), S[:, None]),
        "does not follow the channels",
    ),
    "a larger result": (lambda op, x: op.MUL(conv(op, x), np.full((3, 1, 1, 1, C), 2.0)), SILENT),
    "the layer as a divisor": (lambda op, x: op.DIV(S, conv(op, x)), SILENT),
    "a result that is an output": (
        lambda op, x: (y := conv(op, x), op.ADD(y, T)),
        "a graph output",
    ),
    "a mask": (lambda op, x: op.ADD(fc(op, x), [0, 0, -3.4e38, 0]), "requantize"),
    "rounding on purpose": (
        lambda op, x: op.SUB(op.ADD(fc(op, x), 2.0**23), 2.0**23),
        "requantize",
    ),
    "a shift that is taken off again": (
        lambda op, x: op.SUB(op.ADD(fc(op, x), 900), 900),
        "sums coarsely",
    ),
    "an overflowing factor": (lambda op, x: op.MUL(fc(op, x), 1e38), "requantize"),
    "a fused TANH": (
        lambda op, x: op.ADD(conv(op, x), T, fused_activation_function=Activation.TANH),
        SILENT,
    ),
    "a computed bias": (
        lambda op, x: batchnorm(
            op, op.CONV_2D(x, weights(C, 1, 1, C), op.MEAN(x, [0, 1, 2]), **STRIDES)
        ),
        "bias is computed",
    ),
    "a shift that cancels the bias": (
        lambda op, x: op.SUB(op.FULLY_CONNECTED(x, weights(C, C), np.full(C, 900.0)), 900),
        "lose digits",
    ),
}


@pytest.mark.parametrize("case", STAYING)
def test_what_must_stay(case):
    body, because = STAYING[case]
    assert_stays(build(body, IMAGE), ALL, because)


def test_a_shift_does_not_cross_the_activation_of_the_scale():
    data = build(lambda op, x: op.ADD(op.MUL(tconv(op, x), S, **RELU), T), IMAGE)
    assert_stays(data, NORMS, SILENT)
    assert_fires(data, ALL, {"TRANSPOSE_CONV": 1, "RELU": 1, "ADD": 1})


def int16_model(addend_scale, sum_scale, bias=True):
    def body(op, x):
        matrix = int8(op, weights(C, C))
        scales = 2**-8 * matrix.quantization.scale
        codes = op.constant(np.rint(T / scales), DType.INT64, Quantization.of(scales))
        product = op.FULLY_CONNECTED(
            x, matrix, codes if bias else None, like=tensor((3, C), DType.INT16, 2**-8)
        )
        shift = op.constant(
            np.rint(8 * S / addend_scale), DType.INT16, Quantization.of(addend_scale)
        )
        return op.ADD(shift, product, like=tensor((3, C), DType.INT16, sum_scale), **RELU)

    return build(body, tensor((3, C), DType.INT16, 2**-8))


@pytest.mark.parametrize(("scale", "bias"), [(0.01, True), (0.01, False), (1.5, True)])
def test_int16_folds_to_within_one_code_and_only_on_request(scale, bias):
    data, x = int16_model(0.003, scale, bias), [(weights(3, C) * 500).astype(np.int16)]
    after, outcome = run_passes(data, "fuse_add_with_fully_connected")
    assert ops_of(after) == {"FULLY_CONNECTED": 1}
    assert outcome.rewrites[0].lossy
    assert load(after).main.outputs[0].quantization == Quantization.of(scale)
    (old,), (new,) = run(data, x), run(after, x)
    assert old.any()
    assert np.abs(new - old).max() <= 1
    assert not run_passes(data)[1].rewrites


def test_int16_with_a_scale_for_each_element_of_the_addend():
    def bias_of(data):
        return load(run_passes(data, "fuse_add_with_fully_connected")[0]).main.nodes[0].inputs[2]

    found = bias_of(int16_model(np.array([1, 2, 3, 4]) * 1e-3, 0.01))
    np.testing.assert_allclose(found.array * found.quantization.scale, T + 8 * S, atol=3e-3)


@pytest.mark.parametrize("reason", ["has a fused RELU", "also a graph output", "used elsewhere"])
def test_explain_says_what_keeps_a_scale_out_of_its_layer(reason):
    def body(op, x):
        y = op.FULLY_CONNECTED(x, weights(4, 4), None, fused_activation_function="RELU" in reason)
        return [
            op.MUL(y, weights(4)),
            y if "output" in reason else op.ABS(y if "else" in reason else x),
        ]

    assert_stays(build(body, (2, 4)), "fuse_mul_with_fullyconnected", reason)
