import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import Activation, DType
from tests.support import SILENT, assert_fires, assert_stays, build, tensor, weights

RELU = {"fused_activation_function": Activation.RELU}
DEPTHWISE = "replace_cw_mul_add_with_depthwise_conv"
SHUFFLE = "shuffle_weight_to_16x1float32"


def half(op, numbers):
    return op.DEQUANTIZE(numbers.astype(np.float16))


@pytest.mark.parametrize("kind", ["ADD", "MUL", "DIV"])
@pytest.mark.parametrize(
    ("x", "small", "large"),
    [
        ((3, 4, 4), (3, 4, 1), (3, 4, 4)),
        ((2, 3, 4, 5), (1, 3, 1, 5), (2, 3, 4, 5)),
        ((3, 1), (1, 4), (3, 4)),
        ((-1, 3, 4), (1, 3, 1), (1, 3, 4)),
    ],
)
def test_a_constant_is_expanded_element_by_element(kind, x, small, large):
    data = build(lambda op, x: op.call(kind, weights(*small), x, **RELU), x)
    after = assert_fires(data, "expand_broadcast_const", {kind: 1}, target="litert")
    assert load(after).main.nodes[0].inputs[0].shape == large


def test_an_expanded_constant_stays_float16():
    data = build(lambda op, x: op.ADD(x, half(op, weights(3, 1))), (3, 4))
    assert_fires(data, "expand_broadcast_const", {"ADD": 1, "DEQUANTIZE": 1})


@pytest.mark.parametrize(
    ("x", "small", "because"),
    [((3, 4), (4,), SILENT), ((-1, 4), (1, 4), SILENT), ((2**15, 2**15), (1, 1), "too large")],
)
def test_constants_that_are_not_expanded(x, small, because):
    assert_stays(
        build(lambda op, x: op.ADD(x, weights(*small)), x), "expand_broadcast_const", because
    )


def test_sub_becomes_add_and_leaves_a_shared_constant_alone():
    def body(op, x):
        c = op.constant(weights(4))
        return op.SUB(x, c, **RELU), op.SUB(c, x), op.SUB(x, half(op, weights(3, 1)))

    assert_fires(build(body, (3, 4)), "replace_sub_with_add", {"ADD": 2, "SUB": 1, "DEQUANTIZE": 1})


def test_an_integer_sub_stays():
    assert_stays(
        build(lambda op, x: op.SUB(x, 3), tensor([4], DType.INT32)), "replace_sub_with_add", SILENT
    )


@pytest.mark.parametrize("shape", [(3,), (1, 1, 1, 3)])
def test_scale_and_shift_become_a_depthwise_convolution(shape):
    def body(op, x):
        return op.ADD(weights(*shape), op.MUL(x, weights(*shape, seed=1)), **RELU)

    assert_fires(build(body, (-1, 4, 5, 3)), DEPTHWISE, {"DEPTHWISE_CONV_2D": 1})


@pytest.mark.parametrize(
    ("x", "scale", "options", "because"),
    [
        ((1, 3, 3, 3), (3,), RELU, "fused RELU"),
        ((1, 3, 3, 1), (3,), {}, "broadcast"),
        ((1, 3, 3, 3), (3, 1), {}, "for each channel"),
        ((3, 3, 3), (3,), {}, SILENT),
    ],
)
def test_pairs_that_are_no_depthwise_convolution(x, scale, options, because):
    data = build(lambda op, x: op.ADD(op.MUL(x, weights(*scale), **options), weights(3)), x)
    assert_stays(data, DEPTHWISE, because)


def transposed_convolution(activation):
    def body(op, x):
        options = {"stride_h": 2, "stride_w": 2, "fused_activation_function": activation}
        return op.TRANSPOSE_CONV([1, 8, 8, 2], weights(2, 3, 3, 3), x, weights(2), **options)

    return build(body, (1, 4, 4, 3))


@pytest.mark.parametrize("activation", [Activation.RELU, Activation.RELU6])
@pytest.mark.parametrize("others", [[], ["fuse_activation_function"]])
def test_an_activation_is_split_off(activation, others):
    leaves = {"TRANSPOSE_CONV": 1, activation.name: 1}
    assert_fires(transposed_convolution(activation), ["split_tconv_activation", *others], leaves)


def test_other_activations_stay_fused():
    assert_stays(transposed_convolution(Activation.RELU_N1_TO_1), "split_tconv_activation", SILENT)


def test_shuffled_weights_stay_shared():
    def body(op, x):
        w = op.constant(weights(32, 32))
        return op.FULLY_CONNECTED(op.FULLY_CONNECTED(x, w, None, **RELU), w, weights(32))

    after = assert_fires(build(body, (2, 32), format="circle"), SHUFFLE, {"FULLY_CONNECTED": 2})
    first, second = load(after).main.nodes
    assert first.inputs[1] is second.inputs[1]
    assert first.option("weights_format") == second.option("weights_format") == 127
    assert first.inputs[1].array.ravel()[(1 * 32 + 5) * 16 + 3] == weights(32, 32)[16 + 3, 5]


@pytest.mark.parametrize(
    ("make", "format", "because"),
    [
        (lambda op, y: weights(16, 4), "tflite", "only in Circle"),
        (lambda op, y: weights(15, 4), "circle", "multiple of 16"),
        (lambda op, y: y, "circle", "dense float32"),
        (lambda op, y: np.ones((16, 4), np.int8), "circle", "dense float32"),
    ],
)
def test_weights_that_are_not_shuffled(make, format, because):
    def body(op, x, y):
        return op.FULLY_CONNECTED(x, make(op, y), None)

    assert_stays(build(body, (2, 4), (16, 4), format=format), SHUFFLE, because)
