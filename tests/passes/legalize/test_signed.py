"""TensorFlow 1's uint8 models, in tflite-micro."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import circlepass
from circlepass.formats import load
from circlepass.ir import DType, Quantization, Value
from circlepass.ir.constants import dequantized
from tests.support import (
    assert_fires,
    assert_stays,
    build,
    ops_of,
    run,
    run_passes,
    tensor,
    weights,
)
from tests.support.parity import interface, random_inputs
from tests.support.runtimes import run_all, run_in

STEP, WINDOW = 0.05, {"padding": 0, "stride_h": 1, "stride_w": 1}
POOL = WINDOW | {"filter_height": 2, "filter_width": 2}


def uint8(shape=(1, 4, 4, 4), scale=STEP, zero=110):
    return tensor(shape, DType.UINT8, scale, zero)


def like(scale=STEP, zero=110):
    return Value(DType.UINT8, None, None, Quantization.of(scale, zero))


def stored(shape, zero, spread=30, scale=0.01):
    integers = np.clip(np.rint(zero + spread * weights(*shape)), 0, 255).astype(np.uint8)
    return Value.constant(integers, quantization=Quantization.of(scale, zero))


def bias(count):
    integers = np.rint(900 * weights(count)).astype(np.int32)
    return Value.constant(integers, quantization=Quantization.of(STEP * 0.01))


def layers(op, x, zero, spread):
    def kernel(*shape):
        return stored(shape, zero, spread)

    wide = like(spread / 200)
    return [
        op.CONV_2D(x, kernel(3, 3, 3, 4), bias(3), like=wide, **WINDOW),
        op.DEPTHWISE_CONV_2D(
            x, kernel(1, 3, 3, 8), bias(8), like=wide, depth_multiplier=2, **WINDOW
        ),
        op.FULLY_CONNECTED(x, kernel(5, 64), bias(5), like=wide, fused_activation_function=1),
        op.FULLY_CONNECTED(x, kernel(6, 16), None, like=wide),
        op.TRANSPOSE_CONV([1, 4, 4, 2], kernel(2, 3, 3, 4), x, bias(2), like=wide, **WINDOW),
    ]


def outliers(op, x):
    """Rounded to a scale that spans the one large weight, the many small ones would be lost."""

    def kernel(*shape):
        integers = stored(shape, 0, 4).array.copy()
        integers.flat[5] = 255
        return Value.constant(integers, quantization=Quantization.of(0.01))

    wide = like(0.2)
    return [
        op.CONV_2D(x, kernel(2, 4, 4, 4), bias(2), like=wide, **WINDOW),
        op.FULLY_CONNECTED(x, kernel(2, 64), bias(2), like=wide),
        op.TRANSPOSE_CONV([1, 4, 4, 2], kernel(2, 4, 4, 4), x, bias(2), like=wide, **WINDOW),
    ]


def exact(op, x):
    other = op.MAX_POOL_2D(x, like=like(), **POOL)
    return [
        op.ADD(x, other, like=like(0.11, 90), fused_activation_function=3),
        op.SUB(x, stored((4,), 200), like=like(0.07)),
        op.MUL(x, other, like=like(0.3)),
        op.MAXIMUM(x, op.TRANSPOSE(other, [0, 2, 1, 3]), like=like()),
        op.PAD(op.RESHAPE(other, [1, 2, 8, 4]), [[0, 0], [1, 2], [0, 1], [0, 0]]),
        op.CONCATENATION(x, other, axis=3),
        op.RESIZE_NEAREST_NEIGHBOR(x, [8, 8], like=like()),
        op.ARG_MAX(x, 3, output_type=DType.INT32),
        op.GREATER(other, x),
    ]


def rounded(op, x):
    other = op.QUANTIZE(x, like=like(0.031, 140))
    return [
        op.AVERAGE_POOL_2D(x, like=like(), **POOL),
        op.MEAN(x, [1, 2], keep_dims=True, like=like(0.03)),
        op.RESIZE_BILINEAR(x, [7, 7], align_corners=True, like=like()),
        op.CONCATENATION(x, other, stored((1, 4, 4, 1), 7), axis=3, like=like(0.06, 120)),
        op.SOFTMAX(x, beta=1.0, like=like(1 / 256, 0)),
        op.SOFTMAX(other, beta=1.0, like=like(1 / 255, 0)),
        op.LOGISTIC(x, like=like(1 / 256, 0)),
        op.TANH(x, like=like(1 / 128, 128)),
        op.L2_NORMALIZATION(x, like=like(1 / 128, 128)),
        op.LOG_SOFTMAX(x, like=like(1 / 16, 255)),
        op.RELU6(x, like=like(6 / 255, 0)),
        op.LEAKY_RELU(x, alpha=0.2, like=like()),
        op.PRELU(x, stored((1, 1, 4), 100), like=like()),
        op.HARD_SWISH(x, like=like(0.03, 13)),
        op.QUANTIZE(op.DEQUANTIZE(other), like=like(0.04)),
    ]


FAMILIES = {
    "centred": (lambda op, x: layers(op, x, 128, 90), 0),
    "fitting": (lambda op, x: layers(op, x, 160, 25), 0),
    "outliers": (outliers, 0),
    "exact": (exact, 0),
    "low": (lambda op, x: layers(op, x, 40, 80), 2),
    "high": (lambda op, x: layers(op, x, 250, 80), 2),
    "rounded": (rounded, 2),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_only_a_quantize_reads_uint8(family):
    body, steps = FAMILIES[family]
    model = build(body, uint8())
    after = assert_fires(model, None, target="micro")
    assert any(each.requantizes for each in run_passes(model, None, "micro")[1].rewrites) == (
        steps > 0
    )
    inner = [v for node in load(after).nodes() if node.op != "QUANTIZE" for v in node.inputs if v]
    assert [v for v in inner if v.dtype is DType.UINT8 or v.dtype.is_float] == []


def test_micro_gives_the_values_of_the_original():
    models = [build(body, uint8()) for body, _ in FAMILIES.values()]
    inputs = random_inputs(models[0])
    results = run_all("micro", [(run_passes(m, None, "micro")[0], inputs) for m in models])
    for (family, (_, steps)), model, found in zip(FAMILIES.items(), models, results, strict=True):
        gaps = [
            np.abs(old.astype(int) - new).max()
            for old, new in zip(run(model, inputs, xnnpack=False), found, strict=True)
        ]
        assert max(gaps) <= max(steps, 1), (family, gaps)


def test_a_channel_keeps_its_weights_if_they_fit():
    steps = np.array([[-128, 55, 3, 0], [-200, 10, 50, -4], [-129, 1, 3, 55]])
    kernel = Value.constant(np.uint8(steps + 200), quantization=Quantization.of(0.01, 200))
    model = build(lambda op, x: op.FULLY_CONNECTED(x, kernel, bias(3), like=like()), uint8((1, 4)))
    (layer,) = (n for n in load(run_passes(model, None, "micro")[0]).nodes() if n.op != "QUANTIZE")
    _, new, offsets = layer.inputs
    assert not new.quantization.zero_point.any()
    assert (new.array[0] == steps[0]).all() and offsets.array[0] == bias(3).array[0]
    errors = dequantized(new.array, new.quantization) / 0.01 - steps
    spanning = steps[1:, :1] / -128
    plain = np.rint(steps[1:] / spanning) * spanning - steps[1:]
    assert (np.square(errors[1:]).sum(1) < np.square(plain).sum(1)).all()


def test_computed_weights_with_a_zero_point_stay():
    def body(op, x, kernel):
        return op.FULLY_CONNECTED(x, kernel, None, like=like())

    model = build(body, uint8((1, 4)), uint8((3, 4)))
    assert_stays(model, None, "have a zero point, and are no dense constant", target="micro")


@pytest.mark.parametrize("target", [None, "litert", "ethos-u55"])
def test_a_target_with_uint8_kernels_keeps_them(target):
    model = build(lambda op, x: layers(op, x, 40, 80), uint8())
    assert "QUANTIZE" not in ops_of(run_passes(model, None, target)[0])


@pytest.mark.parametrize(("scale", "left"), [(STEP, 0), (2 * STEP, 2)])
def test_two_changes_of_sign_cancel(scale, left):
    def body(op, x):
        middle = op.RESHAPE(op.QUANTIZE(x, like=tensor(x.shape, DType.INT8, scale, -18)), [8, 8])
        return op.MAXIMUM(*[op.QUANTIZE(middle, like=like())] * 2, like=like())

    model = build(body, uint8())
    after = run_passes(model, "remove_redundant_quantize")[0]
    assert ops_of(after)["QUANTIZE"] == left
    np.testing.assert_array_equal(*(run(each, random_inputs(model)) for each in (model, after)))


def detector(op, x):
    boxes, scores = (
        op.RESHAPE(
            op.CONV_2D(x, stored((n, 1, 1, 4), 60, 70), bias(n), like=like(), **WINDOW), shape
        )
        for n, shape in ((4, [1, 16, 4]), (3, [1, 16, 3]))
    )
    anchors = Value.constant(stored((16, 4), 128).array, quantization=Quantization.of(1 / 255))
    inputs = [boxes, op.LOGISTIC(scores, like=like(1 / 256, 0)), anchors]
    results = [Value(DType.FLOAT32, None)] * 4
    node = op.node("CUSTOM:TFLite_Detection_PostProcess", inputs, None, results)
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2}
    options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.6}
    node.custom_options = bytes(flexbuffers.Dumps(options | {f"{n}_scale": 8.0 for n in "xyhw"}))
    return node.outputs


@pytest.mark.sweep
def test_a_detector_is_verified_and_finds_the_same_boxes():
    model = build(detector, uint8())
    result = circlepass.optimize(model, target="micro")
    verification = result.report.verification
    assert (verification.status, verification.runtime) == ("verified", "micro")
    after, inputs = result.data, random_inputs(model)
    assert interface(after)[0] == interface(model)[0]
    for old, new in zip(run(model, inputs), run_in("micro", after, inputs), strict=True):
        assert old.shape == new.shape
        np.testing.assert_allclose(new, old, atol=0.02)
