"""Models that TensorFlow converts here, in this process, and then runs in its own interpreter."""

import math

import numpy as np
import pytest

import circlepass
from tests.support import ops_of, run, weights

K = math.sqrt(2 / math.pi)

SPELLINGS = {
    "legacy": lambda tf, x: x * (0.5 * (1 + tf.math.erf(x / math.sqrt(2)))),
    "rounded": lambda tf, x: 0.5 * x + 0.5 * x * tf.math.erf(x / 1.41421),
    "erfc": lambda tf, x: x * (tf.math.erfc(-x * math.sqrt(0.5)) / 2),
    "tanh": lambda tf, x: 0.5 * x * (1 + tf.tanh(x * K * (1 + 0.044715 * x * x))),
    "sigmoid": lambda tf, x: x * tf.sigmoid(2 * K * (x + 0.044715 * x**3)),
}


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


def converted(tf, function, shape, storage=None):
    concrete = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], tf.Module())
    converter.allow_custom_ops = True
    if storage is not None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_types = [tf.float16] if storage == "float16" else []
    return converter.convert()


def block(tf, gelu):
    def function(x):
        hidden = gelu(tf, x @ (weights(32, 64) / 6) + weights(64))
        return hidden @ (weights(64, 32) / 8) + weights(32)

    return function


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_converted_gelu_fuses_and_agrees_with_its_source(tf, name):
    function, x = block(tf, SPELLINGS[name]), weights(5, 32)
    result = circlepass.optimize(converted(tf, function, (None, 32)), ["fuse_gelu"])
    assert ops_of(result.data) == {"FULLY_CONNECTED": 2, "GELU": 1}
    (y,) = run(result.data, [x], interpreter_class=tf.lite.Interpreter)
    np.testing.assert_allclose(y, function(tf.constant(x)), atol=1e-5)


@pytest.mark.parametrize("storage", ["float16", "int8"])
def test_compact_weights_stay_compact(tf, storage):
    data = converted(tf, block(tf, SPELLINGS["legacy"]), (4, 32), storage)
    result = circlepass.optimize(data)
    assert ops_of(result.data)["GELU"] == 1
    assert len(result.data) < len(data)
    assert result.report.verification.status == "verified"


def test_a_gelu_in_a_converted_loop(tf):
    def function(x):
        def step(count, x):
            return count + 1, SPELLINGS["legacy"](tf, x + 1)

        return tf.while_loop(lambda count, _: count < 3, step, [tf.constant(0), x])[1]

    x = weights(2, 4)
    result = circlepass.optimize(converted(tf, function, (2, 4)), ["fuse_gelu"])
    assert (ops_of(result.data)["GELU"], ops_of(result.data)["Erf"]) == (1, 0)
    (y,) = run(result.data, [x], interpreter_class=tf.lite.Interpreter)
    np.testing.assert_allclose(y, function(tf.constant(x)), atol=1e-5)
