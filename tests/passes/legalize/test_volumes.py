"""CONV_3D and CONV_3D_TRANSPOSE as two-dimensional convolutions."""

from functools import partial

import numpy as np
import pytest

from circlepass.ir import Quantization
from circlepass.ops import Window
from circlepass.passes.legalize import volumes
from circlepass.rewrite import Pass
from tests.support import (
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    ops_of,
    run,
    run_passes,
    weights,
)
from tests.support.elsewhere import standings
from tests.support.parity import random_inputs

PASS = "decompose_conv_3d"
CLIP = (1, 4, 10, 10, 3)


def steps(strides=(1, 1, 1), dilations=(1, 1, 1)):
    options = {f"stride_{a}": n for a, n in zip("dhw", strides, strict=True)}
    return options | {f"dilation_{a}_factor": n for a, n in zip("dhw", dilations, strict=True)}


def conv(op, x, taps=(3, 3, 3), channels=4, bias=None, **options):
    return op.CONV_3D(x, weights(*taps, x.dims[4], channels) / 4, bias, **steps() | options)


def random_layer(seed, is_transposed=False):
    """A body for `build`, and the shape of its input."""
    rng = np.random.default_rng(seed)
    taps, strides = rng.integers(1, 4, (2, 3)).tolist()
    dilations = rng.integers(1, [3, 2, 2] if is_transposed else [3, 3, 3]).tolist()
    if seed % 4 == 0:
        taps[1:] = strides[1:] = [1, 1]
    padding, batch, given, made = rng.integers([0, 1, 1, 1], [2, 3, 6, 6]).tolist()
    sizes = rng.integers(5, 9, 3).tolist()
    options = steps(strides, dilations) | {"padding": padding}
    options["fused_activation_function"] = int(rng.choice([0, 1, 3]))
    bias = weights(made) if rng.integers(2) else None
    if not is_transposed:
        return partial(conv, taps=taps, channels=made, bias=bias, **options), (batch, *sizes, given)
    windows = map(Window.of, taps, strides, [padding] * 3, dilations)
    kernel, shape = weights(*taps, made, given), [batch, *sizes, made]
    return (
        lambda op, x: op.CONV_3D_TRANSPOSE(shape, kernel, x, bias, **options),
        (batch, *map(Window.count, windows, sizes), given),
    )


def network(op, x):
    """A stem, a (2+1)D block with a shortcut, a gate, and a head, as the converter writes them."""
    x = op.ADD(conv(op, x, channels=8), weights(8), fused_activation_function=1)
    y = conv(op, op.RELU6(conv(op, x, (1, 3, 3), 6)), (3, 1, 1), 8)
    x = op.ADD(x, y, fused_activation_function=1)
    x = op.MUL(x, op.LOGISTIC(conv(op, op.MEAN(x, [1, 2, 3], keep_dims=True), (1, 1, 1), 8)))
    return op.FULLY_CONNECTED(op.MEAN(x, [1, 2, 3]), weights(5, 8), weights(5))


@pytest.mark.parametrize("rule", [volumes.FramesAsBatch, volumes.FramesAsRows, volumes.Transposed])
def test_each_form_holds_for_any_window(rule):
    for seed in range(12):
        data = build(*random_layer(seed, rule is volumes.Transposed))
        after = assert_fires(data, [Pass("one", "", rule)], target="micro")
        assert not any("3D" in kind for kind in ops_of(after))


@pytest.mark.parametrize("target", ["micro", pytest.param("gpu", marks=pytest.mark.sweep)])
def test_only_the_edges_stay_behind_and_the_values_are_right(target):
    layers = [random_layer(seed, seed % 2) for seed in range(6)] + [(network, CLIP)]
    models = [build(*each) for each in layers]
    jobs = [(assert_fires(each, None, target=target), random_inputs(each)) for each in models]
    for number, found in enumerate(standings(target, jobs)):
        assert found.error < 1e-5, number
        assert {each.partition(":")[0] for each in found.refusals} <= {
            "RESHAPE",
            "SPLIT_V",
            "SQUEEZE",
        }, number
    assert found.on_cpu == (target == "gpu")


def test_the_bias_and_the_activation_behind_it_are_taken_in():
    data = build(lambda op, x: op.RELU(op.ADD(weights(4), conv(op, x, (3, 1, 1)))), CLIP)
    assert_fires(data, PASS, {"RESHAPE": 2, "CONV_2D": 1})


@pytest.mark.parametrize("scales", [None, 0.1, [0.1, 0.2]], ids=["float16", "int8", "per channel"])
def test_weights_keep_their_type(scales):
    def body(op, x):
        stored = op.constant(
            (20 * weights(2, 3, 3, 3, 2)).astype(np.int8 if scales else np.float16)
        )
        stored.quantization = scales and Quantization.of(
            scales, np.zeros_like(scales, int), 4 * (scales != 0.1)
        )
        return op.CONV_3D(x, op.DEQUANTIZE(stored), None, **steps())

    assert ops_of(assert_fires(build(body, CLIP), PASS))["DEQUANTIZE"] == 1


def test_by_default_a_slow_model_is_lowered_and_takes_other_batches_but_no_other_frames():
    data = build(lambda op, x: conv(op, conv(op, x, channels=16), channels=16), (1, 4, 12, 12, 3))
    after = assert_fires(data, None)
    assert "CONV_3D" not in ops_of(after)
    assert_same_values(data, after, [weights(2, 4, 12, 12, 3)])
    with pytest.raises(RuntimeError):
        run(after, [weights(1, 4, 9, 16, 3)])


def test_by_default_a_single_tap_stays_since_it_is_as_fast():
    assert_stays(build(partial(conv, taps=(1, 1, 1), channels=32), CLIP), None, SILENT)


def test_by_default_a_small_gain_fixes_no_size():
    def body(op, x):
        return op.FULLY_CONNECTED(conv(op, x), weights(4096, 4), None, keep_num_dims=True)

    assert "CONV_3D" in ops_of(run_passes(build(body, CLIP))[0])


@pytest.mark.parametrize(
    ("body", "shapes", "because"),
    [
        (conv, [(1, -1, 10, 10, 3)], "dynamic"),
        (lambda op, x, w: op.CONV_3D(x, w, None, **steps()), [CLIP, (1, 1, 1, 3, 2)], "constant"),
        (partial(conv, taps=(33, 1, 1)), [CLIP], "too many frames"),
    ],
)
def test_near_misses_stay(body, shapes, because):
    assert_stays(build(body, *shapes), PASS, because)
