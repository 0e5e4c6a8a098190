import numpy as np
import pytest

from circlepass.formats import load
from tests.passes.fuse.norms.spellings import BETA, GAMMA, RELU, TAILS, layernorm, mean
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, run_passes, weights

PASS, IMAGE, FUSED = "fuse_instnorm", (2, 8, 8, 8), {"INSTANCE_NORM": 1}


def circle(body, shape=IMAGE):
    return build(body, shape, format="circle")


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(("g", "b"), [(GAMMA, BETA), (1, weights(1, 1, 1, 8)), (2, 0)])
def test_each_tail_fuses(tail, g, b):
    data = circle(lambda op, x: layernorm(op, x, "square", tail, [1, 2], g, b))
    (node,) = load(assert_fires(data, PASS, FUSED)).nodes()
    assert [value.shape for value in node.inputs[1:]] == [(8,), (8,)]


def test_an_appended_axis_goes_and_the_activation_stays():
    def body(op, x):
        g = weights(1, 1, 1, 8, 1)
        y = layernorm(op, op.RESHAPE(x, [*IMAGE, 1]), axes=[1, 2, 4], g=g, b=0)
        return op.ADD(op.RESHAPE(y, IMAGE), BETA, **RELU)

    assert_fires(circle(body), PASS, FUSED)


@pytest.mark.parametrize(("bias", "leaves"), [((1, 4, 1), FUSED), ((1, 4, 8), FUSED | {"ADD": 1})])
def test_at_rank_3_the_channels_come_first(bias, leaves):
    data = circle(lambda op, x: layernorm(op, x, g=1, b=weights(*bias)), (2, 4, 8))
    assert_fires(data, PASS, leaves)


def test_a_scale_along_another_axis_stays_outside():
    data = circle(lambda op, x: layernorm(op, x, axes=[1, 2], g=weights(8, 1)))
    assert_fires(data, PASS, FUSED | {"MUL": 1, "ADD": 1})


def test_a_shared_gamma_keeps_its_shape_for_its_other_user():
    def body(op, x):
        g = op.constant(weights(1, 1, 1, 8))
        return [
            layernorm(op, x, axes=[1, 2], g=g),
            op.CONCATENATION(mean(op, x, [1, 2]), g, axis=0),
        ]

    assert_fires(circle(body), PASS)


@pytest.mark.parametrize(
    ("shape", "axes"), [(IMAGE, [3]), (IMAGE, [2, 3]), (IMAGE, [0, 1, 2]), ((2, 8, 8), [2])]
)
def test_other_axes_stay(shape, axes):
    assert_stays(circle(lambda op, x: layernorm(op, x, axes=axes), shape), PASS, SILENT)


def test_dynamic_channels_are_explained():
    data = circle(lambda op, x: layernorm(op, x, axes=[1, 2], g=1, b=0), (2, 8, 8, -1))
    assert_stays(data, PASS, "fixed number of channels")


def outer_epsilon(op, x, is_swapped=False):
    centred = op.SUB(x, mean(op, x, [1, 2]))
    deviation = op.ADD(op.SQRT(mean(op, op.SQUARE(centred), [1, 2])), 1e-9)
    return op.DIV(deviation, centred) if is_swapped else op.DIV(centred, deviation)


def test_moving_epsilon_under_the_root_is_lossy():
    data = circle(outer_epsilon)
    assert_fires(data, PASS, FUSED)
    assert "epsilon" in run_passes(data, PASS)[1].rewrites[0].lossy
    assert "INSTANCE_NORM" not in ops_of(run_passes(data)[0])
    assert_stays(circle(lambda op, x: outer_epsilon(op, x, is_swapped=True)), PASS, SILENT)


def test_a_single_gamma_is_repeated():
    data = circle(lambda op, x: op.INSTANCE_NORM(x, np.float32([2]), BETA, epsilon=1e-3))
    assert load(assert_fires(data, PASS, FUSED)).main.nodes[0].inputs[1].shape == (8,)


def test_tflite_is_told_why_not():
    assert_stays(build(lambda op, x: layernorm(op, x, axes=[1, 2]), IMAGE), PASS, "only in Circle")


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("shape", [(1, 1, 1, 8), (2, 1, 3, 8), (2, 3, 3, 1)])
def test_axes_of_size_1(tail, shape):
    g, b = weights(shape[3]), weights(shape[3], seed=1)
    data = circle(lambda op, x: layernorm(op, x, "square", tail, [1, 2], g, b), shape)
    # Small values: over one place, a one-pass tail cancels terms of x / sqrt(epsilon).
    assert_fires(data, PASS, FUSED, inputs=[weights(*shape) / 64])


def test_one_place_at_rank_3_and_with_an_outer_epsilon():
    data = circle(lambda op, x: layernorm(op, x, g=1, b=weights(1, 4, 1)), (2, 4, 1))
    assert_fires(data, PASS, FUSED)
    assert_fires(circle(outer_epsilon, (1, 1, 1, 8)), PASS, FUSED)
    assert_stays(circle(lambda op, x: layernorm(op, x, axes=[3]), (1, 1, 1, 8)), PASS, SILENT)


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize(
    ("shape", "shift"),
    [
        ((1, 4, 1), np.zeros((1, 4, 1), np.float32)),
        ((2, 4, 8), np.full((1, 4, 1), 0.5, np.float32)),
        ((2, 1, 8), weights(1, 1, 1)),
        ((1, 1, 1), weights(1, 1, 1)),
    ],
)
def test_at_rank_3_a_shift_that_is_one_number_marks_the_channels_too(tail, shape, shift):
    data = circle(lambda op, x: layernorm(op, x, "square", tail, g=1, b=op.constant(shift)), shape)
    assert_fires(data, PASS, FUSED, inputs=[weights(*shape) / 64])


@pytest.mark.parametrize(("g", "b"), [(1, 0), (1, BETA), (GAMMA, weights(1, 1, 8))])
def test_the_layernorm_of_one_token_stays(g, b):
    assert_stays(circle(lambda op, x: layernorm(op, x, g=g, b=b), (2, 1, 8)), PASS, SILENT)
