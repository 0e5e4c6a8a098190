import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import DType, Padding
from tests.passes.fuse.layers.integers import TYPES, layer, moved, ranged, step
from tests.support import SHARED, assert_fires, assert_stays, build, needs_shared, run, weights
from tests.support.layers import RELU, C
from tests.support.parity import random_inputs, run_passes
from tests.support.runtimes import run_in

NAME = "fuse_dilation"
VALID = {"padding": Padding.VALID}
typed = pytest.mark.parametrize("dtype", TYPES.values(), ids=TYPES)


def around(op, x, inner, block=(2, 3), pads=((2, 3), (3, 3)), crops=((0, 1), (0, 0))):
    spread = moved(op, "SPACE_TO_BATCH_ND", x, block, pads)
    return moved(op, "BATCH_TO_SPACE_ND", inner(spread), block, crops)


def sequence(op, x, idle, pads=((4, 6),), crops=((0, 2),)):
    def inner(spread):
        taps = (1, 3) if idle == 1 else (3, 1)
        y = layer(op, op.EXPAND_DIMS(spread, idle), taps=taps, **VALID)
        return op.RESHAPE(y, [-1, y.shape[3 - idle], C])

    return around(op, x, inner, [4], pads, crops)


@typed
@pytest.mark.parametrize("kind", ["CONV_2D", "DEPTHWISE_CONV_2D"])
def test_a_dilated_image(dtype, kind):
    def body(op, x):
        return around(op, x, lambda s: layer(op, s, kind, **VALID, **RELU))

    assert_fires(build(body, ranged((-1, 7, 6, C), dtype)), NAME, {kind: 1})


@pytest.mark.parametrize(
    ("options", "leaves"),
    [({}, {"PAD": 1}), ({"dilation_h_factor": 2, **VALID}, {"PAD": 1})],
    ids=["same padding", "a dilation"],
)
def test_what_the_convolution_had_adds_up(options, leaves):
    def body(op, x):
        return around(op, x, lambda s: layer(op, s, **options))

    assert_fires(build(body, ranged((1, 9, 6, C), DType.INT8)), NAME, {"CONV_2D": 1} | leaves)


@typed
@pytest.mark.parametrize("idle", [1, 2])
def test_a_dilated_sequence(dtype, idle):
    data = build(lambda op, x: sequence(op, x, idle), ranged((-1, 10, C), dtype))
    assert_fires(data, NAME, {"RESHAPE": 2, "CONV_2D": 1})


def causal(op, x):
    return sequence(op, op.PAD(x, [[0, 0], [8, 0], [0, 0]]), 1, [[0, 2]], [[0, 2]])


@typed
def test_a_causal_sequence_is_padded_once(dtype):
    data = build(causal, ranged((2, 10, C), dtype))
    after = assert_fires(data, None)
    assert [n.op for n in load(after).nodes()][1:] == ["PAD", "CONV_2D", "RESHAPE"]


@typed
def test_a_bias_and_an_activation_come_along(dtype):
    def body(op, x):
        return around(op, x, lambda s: step(op, "ADD", layer(op, s, **VALID), weights(C), **RELU))

    assert_fires(build(body, ranged((1, 7, 6, C), dtype)), NAME, {"CONV_2D": 1, "ADD": 1})


def computed(op, x, crops_all):
    """As TensorFlow pads an image of any size to a multiple of the block."""
    extra = op.FLOOR_MOD(
        op.SUB(0, op.STRIDED_SLICE(op.SHAPE(x, out_type=DType.INT32), [1], [3], [1])), [2, 3]
    )
    pads = op.PACK([2, 3], op.ADD(extra, [2, 3]), axis=1, values_count=2)
    crops = op.PACK([0, 0], op.MUL(extra, 0) if not crops_all else extra, axis=1, values_count=2)
    return around(op, x, lambda s: layer(op, s, **VALID), pads=pads, crops=crops)


@pytest.mark.parametrize("size", [(6, 6), (7, 5)])
def test_computed_paddings_that_are_cropped_again(size):
    data = build(lambda op, x: computed(op, x, True), (-1, -1, -1, C))
    assert_fires(data, None, {"CONV_2D": 1}, inputs=[weights(2, *size, C)])


def scrambled(op, x):
    def inner(spread):
        return op.RESHAPE(layer(op, op.RESHAPE(spread, [2, 2, 5, C]), taps=(1, 3)), [4, 5, C])

    return around(op, x, inner, [4], [[0, 0]], [[0, 0]])


NEAR_MISSES = {
    "depends on the input": (lambda op, x: computed(op, x, False), (1, -1, -1, C)),
    "mixes the axes": (scrambled, (1, 20, C)),
    "strides": (lambda op, x: around(op, x, lambda s: layer(op, s, stride_w=2)), (1, 7, 6, C)),
    "more is cropped": (lambda op, x: sequence(op, x, 1, [[0, 2]], [[1, 2]]), (1, 14, C)),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_misses(reason):
    assert_stays(build(*NEAR_MISSES[reason]), NAME, reason)


@needs_shared
def test_an_integer_network_is_right_in_tflite_micro():
    data = (SHARED / "models/quantized/tcn_dyn_int8.tflite").read_bytes()
    inputs = random_inputs(data, 1)
    [found] = run_in("micro", run_passes(data, target="micro")[0], inputs)
    assert np.abs(found.astype(int) - run(data, inputs, xnnpack=False)[0]).max() <= 1
