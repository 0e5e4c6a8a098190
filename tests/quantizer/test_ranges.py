import numpy as np
import pytest

from circlepass.formats import load
from circlepass.quantizer.calibration import Histogram
from circlepass.quantizer.ranges import least_error_range
from circlepass.quantizer.saturation import saturated
from tests.support import build, weights
from tests.support.quantizing import RELU


def histogram(samples):
    found = Histogram()
    for each in samples:
        found.add(np.float32(each))
    return found


def squared_error(x, low, high):
    step = (high - low) / 255
    return np.mean((np.rint(np.clip(x, low, high) / step) * step - x) ** 2)


def test_a_long_tail_is_clipped_where_that_gives_less_error():
    x = np.random.default_rng(0).laplace(size=(4, 50000, 8))
    low, high = least_error_range(histogram(x), 1)
    assert x.min() < low and high < x.max()
    assert squared_error(x, low, high) < 0.8 * squared_error(x, x.min(), x.max())


def test_a_range_has_room_where_each_sample_excites_other_channels():
    steady = np.random.default_rng(0).random((16, 50, 16))
    sparse = steady * np.eye(16)[:, None]
    assert least_error_range(histogram(steady), 8)[1] < 1.1
    assert least_error_range(histogram(sparse), 8)[1] > 2


def test_infinities_take_no_part_of_a_range():
    seen = histogram([[-np.inf, -1, 2, -3e38]])
    assert (seen.low, seen.high, seen.least) == (-1, 2, -np.inf)


@pytest.mark.parametrize("options", [RELU, {}])
def test_a_term_needs_no_range_for_what_a_relu_drops(options):
    a, b = 10 * weights(100), weights(100, seed=1)
    inputs = load(build(lambda op, x, y: op.ADD(x, y, **options), [100], [100])).main.inputs
    first, second = (saturated(v, dict(zip(inputs, (a, b), strict=True))) for v in inputs)
    assert (first.min() >= -b.max()) == bool(options)
    assert (np.maximum(first + second, 0) == np.maximum(a + b, 0)).all()
