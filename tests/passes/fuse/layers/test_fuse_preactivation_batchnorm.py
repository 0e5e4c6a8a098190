import numpy as np
import pytest

from circlepass.formats import load
from tests.support import (
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    ops_of,
    run_passes,
    weights,
)
from tests.support.layers import IMAGE, RELU, STRIDES, C, conv, fc, half, int8, plain, pool

PASS, POSITIVE = "fuse_preactivation_batchnorm", "make_batchnorm_gamma_positive"
GAMMA, BETA = np.abs(weights(C, seed=1)) + 0.5, weights(C, seed=2)


def norm(op, x, gamma=GAMMA, beta=BETA):
    return op.ADD(op.MUL(x, gamma), beta, **RELU)


def residual_blocks(op, x):
    y = op.ADD(conv(op, x), x)
    for block in (1, 2):
        y = op.ADD(pool(op, y), conv(op, norm(op, y), seed=block))
    return y


FIRING = {
    "between convolutions": (
        lambda op, x: conv(op, norm(op, conv(op, x), GAMMA.reshape(1, 1, 1, C))),
        {"CONV_2D": 2, "RELU": 1},
    ),
    "through pools and means": (
        lambda op, x: fc(op, op.MEAN(norm(op, pool(op, conv(op, x))), [1, -2])),
        {"CONV_2D": 1, "MAX_POOL_2D": 1, "RELU": 1, "MEAN": 1, "FULLY_CONNECTED": 1},
    ),
    "two readers, nothing above": (
        lambda op, x: (conv(op, y := norm(op, x)), conv(op, y, seed=1)),
        {"ADD": 1, "CONV_2D": 2},
    ),
    "nothing below": (
        lambda op, x: norm(op, op.ADD(x, conv(op, x))),
        {"CONV_2D": 1, "ADD": 1, "MUL": 1},
    ),
    "residual blocks": (residual_blocks, {"CONV_2D": 3, "ADD": 3, "RELU": 2, "MAX_POOL_2D": 2}),
    "the shift stops at a PAD": (
        lambda op, x: conv(op, norm(op, op.PAD(conv(op, x), [[0, 0], [1, 1], [1, 1], [0, 0]]))),
        {"CONV_2D": 2, "PAD": 1, "ADD": 1},
    ),
    "and at an activation": (
        lambda op, x: conv(op, norm(op, conv(op, x, **RELU))),
        {"CONV_2D": 2, "ADD": 1},
    ),
    "and at a value that others use": (
        lambda op, x: (conv(op, norm(op, y := conv(op, x))), op.TANH(y)),
        {"CONV_2D": 2, "ADD": 1, "TANH": 1},
    ),
    "and at a computed bias": (
        lambda op, x: conv(
            op, norm(op, op.CONV_2D(x, weights(C, 1, 1, C), op.MEAN(x, [0, 1, 2]), **STRIDES))
        ),
        {"CONV_2D": 2, "ADD": 1, "MEAN": 1},
    ),
    "a shared beta": (
        lambda op, x: (conv(op, norm(op, x, beta=(beta := op.constant(BETA)))), op.MUL(x, beta)),
        {"CONV_2D": 1, "ADD": 1, "MUL": 1},
    ),
}


@pytest.mark.parametrize("case", FIRING)
def test_the_norm_moves_as_far_as_it_can(case):
    body, leaves = FIRING[case]
    assert_fires(build(body, IMAGE), PASS, leaves)


@pytest.mark.parametrize(
    ("body", "because"),
    [
        (lambda op, x: conv(op, norm(op, conv(op, x), [1, -1, 2, 3])), "negative gamma"),
        (lambda op, x: conv(op, op.ADD(op.MUL(x, GAMMA, **RELU), BETA, **RELU)), SILENT),
        (lambda op, x: conv(op, norm(op, x), int8), "no layer"),
        (lambda op, x: fc(op, op.MEAN(norm(op, x), [-1])), "no layer"),
        (lambda op, x: (op.ADD(op.SUB(x, BETA), y := conv(op, x)), y), SILENT),
    ],
)
def test_what_must_stay(body, because):
    assert_stays(build(body, IMAGE), PASS, because)


@pytest.mark.parametrize("store", [plain, half])
def test_a_zero_gamma_leaves_the_relu_of_beta(store):
    def body(op, x):
        return conv(op, norm(op, conv(op, x), [1, 0, 2, 0], [1, 2, -1, -2]), store)

    assert_fires(build(body, IMAGE), PASS, {"CONV_2D": 2, "RELU": 1})


def test_negative_gammas_are_replaced_only_in_the_norm():
    def model(gamma):
        def body(op, x):
            shared = op.constant([1.0, -2.0, 3.0, -4.0])
            return conv(op, norm(op, conv(op, x), gamma or shared)), op.MUL(x, shared)

        return build(body, IMAGE)

    after, outcome = run_passes(model(None), POSITIVE)
    assert [bool(each.lossy) for each in outcome.rewrites] == [True]
    assert_same_values(model([1, 1e-10, 3, 1e-10]), after)
    assert len(load(after).main) == len(load(model(None)).main)
    fused, _ = run_passes(model(None), [POSITIVE, PASS])
    assert ops_of(fused) == {"CONV_2D": 2, "RELU": 1, "MUL": 1}
    assert_same_values(after, fused)
