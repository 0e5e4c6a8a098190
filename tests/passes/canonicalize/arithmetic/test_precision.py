"""No fold may round a large term that the data then cancels."""

import re

import numpy as np
import pytest

from tests.support import assert_fires, assert_same_values, build, run_passes, weights
from tests.support.layers import IMAGE, RELU, STRIDES, C, conv, fc

COLUMNS = {"a latitude": (37.77, 0.01), "a constant column": (5.1, 1e-7), "a year": (1000.1, 0.5)}


def standardised(op, x, mean, deviation):
    return op.DIV(op.SUB(x, mean), deviation)


def picked(op, x):
    """A convolution that rounds nothing."""
    return op.CONV_2D(x, np.eye(C, dtype="f").reshape(C, 1, 1, C), np.zeros(C, "f"), **STRIDES)


FOLDS = {
    "into the next layer": lambda op, x, m, d: fc(op, standardised(op, x, m, d)),
    "into the layer before": lambda op, x, m, d: standardised(op, picked(op, x), m, d),
    "into a further shift": lambda op, x, m, d: op.ADD(standardised(op, x, m, d), weights(C)),
    "of two shifts, then a scale": lambda op, x, m, d: standardised(op, op.SUB(x, m), -d / 3, d),
    "into a layer, then a scale": lambda op, x, m, d: op.DIV(
        op.ABS(fc(op, op.SUB(x, m), bias=False)), d
    ),
}


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("fold", FOLDS)
def test_a_mean_that_is_large_against_its_deviation_keeps_its_digits(fold, column):
    mean, deviation = np.float32([[0.5, 0, -1, 0], [1, 2, 0.5, 1]])
    mean[1], deviation[1] = COLUMNS[column]
    data = build(lambda op, x: FOLDS[fold](op, x, mean, deviation), IMAGE)
    after, outcome = run_passes(data, target="litert")
    assert_same_values(data, after, [mean + deviation * weights(*IMAGE)], tolerance=2e-6)
    assert any(re.search("lose digits|requantize", each.miss.reason) for each in outcome.misses)


def test_two_layers_that_nearly_cancel_stay_apart():
    def body(op, x):
        matrix = 1e3 * weights(C, C)
        return op.SUB(*(op.FULLY_CONNECTED(x, w, None) for w in (matrix + weights(C, C), matrix)))

    outcome = run_passes(build(body, (2, C)), "fuse_horizontal_fc_layers")[1]
    assert not outcome.rewrites
    assert "lose digits" in outcome.misses[0].miss.reason


def test_an_ordinary_batch_norm_folds():
    def body(op, x):
        y = standardised(op, conv(op, x), 3 * weights(C), np.float32([0.2, 1, 3, 0.5]))
        return op.ADD(op.MUL(y, weights(C, seed=1)), weights(C, seed=2), **RELU)

    assert_fires(build(body, IMAGE), None, {"CONV_2D": 1})


def test_the_normalisation_of_an_image_folds():
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    data = build(lambda op, x: standardised(op, op.DIV(x, 255), mean, deviation), (1, 4, 4, 3))
    pixels = np.linspace(0, 255, 48, dtype="f").reshape(1, 4, 4, 3)
    assert_fires(data, None, {"MUL": 1, "ADD": 1}, inputs=[pixels])


@pytest.mark.parametrize(
    "normalised",
    [
        lambda op, x: standardised(op, x, 0.1307, 0.3081),
        lambda op, x: standardised(op, x, 0.5, 0.5),
        lambda op, x: op.SUB(op.DIV(x, 127.5), 1),
    ],
)
def test_the_normalisation_of_an_image_folds_into_a_wide_layer(normalised):
    def body(op, x):
        return op.FULLY_CONNECTED(normalised(op, x), weights(32, 3072) / 30, None)

    assert_fires(build(body, (1, 3072)), None, {"FULLY_CONNECTED": 1})
