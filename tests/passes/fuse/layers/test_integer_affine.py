import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import Activation, DType, Quantization
from tests.passes.fuse.layers.integers import layer, ranged, step
from tests.support import SHARED, assert_fires, assert_stays, build, needs_shared, ops_of, run
from tests.support.layers import IMAGE, RELU, C
from tests.support.npu import in_vela
from tests.support.parity import random_inputs, run_passes

SCALE, SHIFT = [1.0, -1.25, 1.5, 2.0], [0.5, -1.0, 0.25, 0.0]
NARROW = (-4.0, 4.0)
"""Within what any channel's own range becomes, so that only the last range clamps."""
SUFFIXES = {
    "CONV_2D": "conv",
    "DEPTHWISE_CONV_2D": "dwconv",
    "TRANSPOSE_CONV": "tconv",
}
BATCHNORM = "fuse_batchnorm_with_conv"


def model(body, dtype=DType.INT8, shape=IMAGE):
    return build(body, ranged(shape, dtype))


def normed(op, y, span=NARROW, **options):
    return step(op, "ADD", step(op, "MUL", y, SCALE, (-18, 18)), SHIFT, span, **options)


@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT16])
@pytest.mark.parametrize("kind", SUFFIXES)
def test_a_batch_norm_goes_into_the_scales_and_the_bias(kind, dtype):
    data = model(lambda op, x: normed(op, layer(op, x, kind)), dtype)
    after = assert_fires(data, f"fuse_batchnorm_with_{SUFFIXES[kind]}", {kind: 1})
    old, new = (load(each).main.nodes[0].inputs[1].array for each in (data, after))
    np.testing.assert_array_equal(np.abs(new), np.abs(old))
    assert_stays(data, None, "it would requantize")


def test_weights_with_one_scale_get_one_for_each_channel():
    def body(op, x):
        return step(op, "MUL", layer(op, x, "FULLY_CONNECTED", axis=None), SCALE, NARROW, **RELU)

    assert_fires(model(body, shape=(9, C)), "fuse_mul_with_fullyconnected", {"FULLY_CONNECTED": 1})


def test_a_constant_minus_the_result_behind_a_transpose():
    def body(op, x):
        y = op.TRANSPOSE(layer(op, x), [0, 3, 1, 2])
        return step(op, "SUB", y, np.reshape(SHIFT, (C, 1, 1)), NARROW, swapped=True)

    assert_fires(model(body), "fuse_add_with_conv", {"CONV_2D": 1, "TRANSPOSE": 1})


def test_an_activation_goes_into_the_range():
    def body(op, x):
        y = layer(op, x, span=(0, 6), fused_activation_function=Activation.RELU6)
        return step(op, "MUL", y, 1 / 6, (0, 1))

    after = assert_fires(model(body), "fuse_mul_with_conv", {"CONV_2D": 1})
    assert not load(after).main.nodes[0].activation


def saturating(op, x):
    return normed(op, step(op, "ADD", layer(op, x, span=(-2, 2)), SHIFT), (-6, 6))


def test_a_range_that_saturates_stays_as_bounds():
    assert_fires(model(saturating), BATCHNORM, {"CONV_2D": 1, "MAXIMUM": 1, "MINIMUM": 1})


def test_bounds_must_not_outnumber_the_steps():
    data = model(lambda op, x: normed(op, layer(op, x, span=(-2, 2)), (-6, 6)))
    assert_stays(data, BATCHNORM, "intermediate ranges clamp")


def test_the_lossy_pass_differs_only_where_the_original_saturates():
    data = model(saturating)
    after, outcome = run_passes(data, "fuse_past_saturation")
    assert ops_of(after) == {"CONV_2D": 1}
    assert all(each.lossy for each in outcome.rewrites)
    inputs = random_inputs(data)
    [sums] = run(model(lambda op, x: layer(op, x, span=(-2, 2))), inputs)
    gaps = np.abs(run(after, inputs)[0].astype(int) - run(data, inputs)[0])
    assert gaps[np.abs(sums.astype(int)) < 126].max() <= 5 < gaps.max()


@pytest.mark.parametrize("options", [RELU, {"span": (0, 8)}], ids=["fused", "left to the range"])
def test_the_lossy_pass_keeps_a_relu(options):
    data = model(lambda op, x: step(op, "ADD", layer(op, x, **options), SHIFT))
    assert_stays(data, "fuse_past_saturation", "intermediate ranges clamp")


def unsigned(op, x, factor):
    kernel = op.constant(
        np.arange(C * C).reshape(C, C) * 15, DType.UINT8, Quantization.of(4e-3, 99)
    )
    y = op.FULLY_CONNECTED(x, kernel, None, like=ranged(None, DType.UINT8, -9, 8))
    return step(op, "MUL", y, factor, NARROW)


def test_uint8_takes_one_positive_factor():
    name = "fuse_mul_with_fullyconnected"
    one, each = (
        model(lambda op, x, f=f: unsigned(op, x, f), DType.UINT8, (9, C)) for f in (2, SCALE)
    )
    assert_fires(one, name, {"FULLY_CONNECTED": 1})
    assert_stays(each, name, "one scale for each factor")


NEAR_MISSES = {
    "multiplied by 0": lambda op, x: step(op, "MUL", layer(op, x), [1, 0, 1, 1], NARROW),
    "does not follow the channels": lambda op, x: step(
        op, "MUL", layer(op, x), np.c_[SCALE], NARROW
    ),
    "rescale the sums": lambda op, x: step(op, "MUL", layer(op, x), SCALE, (-1e-3, 1e-3)),
    "a graph output": lambda op, x: [y := layer(op, x), step(op, "MUL", y, SCALE, NARROW)],
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_misses(reason):
    assert_stays(model(NEAR_MISSES[reason]), "fuse_mul_with_conv", reason)


def test_a_shift_that_the_accumulator_cannot_hold_stays():
    data = model(lambda op, x: step(op, "ADD", layer(op, x), [1e6] * C, (0, 1e6)))
    assert_stays(data, "fuse_past_saturation", "overflow the accumulator")


@needs_shared
def test_a_temporal_network_takes_far_fewer_cycles_on_an_npu():
    data = (SHARED / "models/quantized/tcn_dyn_int8.tflite").read_bytes()
    after = assert_fires(data, None, target="ethos-u55")
    (left, cycles), (_, before) = (in_vela(each, "ethos-u55") for each in (after, data))
    assert not left
    assert cycles <= 0.6 * before
