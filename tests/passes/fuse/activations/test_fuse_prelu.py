import numpy as np
import pytest

from circlepass.formats import load
from tests.support import SILENT, assert_fires, assert_stays, build, weights
from tests.support.layers import IMAGE, RELU, C, half

ALPHA = weights(C)


def onnx(op, x, alpha=ALPHA, one_half=0.5, z=None, **options):
    doubled = op.SUB(x, op.ABS(z or x), **options)
    return op.ADD(op.RELU(x), op.MUL(op.MUL(doubled, alpha), one_half))


@pytest.mark.parametrize(
    "body",
    [
        onnx,
        lambda op, x: onnx(op, x, weights(4, 1, C)),
        lambda op, x: op.ADD(op.MUL(ALPHA, op.SUB(x, op.ABS(x))), op.RELU(x)),
        lambda op, x: op.ADD(op.MAXIMUM(x, 0), op.MUL(op.MINIMUM(0, x), ALPHA)),
        lambda op, x: op.SUB(op.RELU(x), op.MUL(ALPHA, op.RELU(op.NEG(x)))),
        lambda op, x: op.ADD(op.RELU(x), op.MUL(op.MUL(x, -1, **RELU), ALPHA)),
        lambda op, x: op.ADD(op.RELU(x), op.MUL(op.RELU(op.SUB(0, x)), ALPHA)),
    ],
)
@pytest.mark.parametrize(("shape", "format"), [(IMAGE, "circle"), ((-1, 4, 4, C), "tflite")])
def test_each_spelling_fuses(body, shape, format):
    assert_fires(build(body, shape, format=format), "fuse_prelu", {"PRELU": 1})


@pytest.mark.parametrize(
    ("slope", "format", "kind", "shape"),
    [
        (0.2, "tflite", "LEAKY_RELU", None),
        (1.5, "tflite", "PRELU", (C,)),
        (-0.2, "tflite", "PRELU", (C,)),
        (0.2, "circle", "PRELU", (1,)),
    ],
)
def test_one_slope_for_all_channels(slope, format, kind, shape):
    data = build(lambda op, x: onnx(op, x, slope), IMAGE, format=format)
    [node] = load(assert_fires(data, "fuse_prelu", {kind: 1})).nodes()
    assert node.input(1).shape == shape


def test_a_circle_file_gets_leaky_relu_where_the_target_has_no_prelu():
    data = build(lambda op, x: onnx(op, x, 0.2), IMAGE, format="circle")
    assert_fires(data, None, {"LEAKY_RELU": 1})


def test_a_float16_slope_stays_float16():
    data = build(lambda op, x: onnx(op, x, half(op, ALPHA)), IMAGE)
    assert_fires(data, "fuse_prelu", {"DEQUANTIZE": 1, "PRELU": 1})


@pytest.mark.parametrize(
    ("body", "because"),
    [
        (lambda op, x: onnx(op, x, weights(3, 1, C)), "broadcasts"),
        (lambda op, x: onnx(op, x, one_half=np.full((1, 1, 1), 0.5)), "broadcasts"),
        (lambda op, x: onnx(op, x, **RELU), "fused RELU"),
        (lambda op, x: onnx(op, x, z=op.TANH(x)), SILENT),
        (lambda op, x: op.SUB(op.MUL(op.MINIMUM(x, 0), ALPHA), op.RELU(x)), SILENT),
        (lambda op, x: op.ADD(op.RELU(x), op.MUL(op.RELU(op.MUL(x, 2)), ALPHA)), SILENT),
        (lambda op, x: op.ADD(op.RELU(x), op.ADD(op.MINIMUM(x, 0), ALPHA)), SILENT),
    ],
)
def test_what_must_stay(body, because):
    assert_stays(build(body, (2, C)), "fuse_prelu", because)
