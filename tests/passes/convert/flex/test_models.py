"""Whole models, as the converter writes them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import circlepass
from tests.support import SHARED, needs_shared, run_passes, weights
from tests.support.flex import assert_computes, converted


def images(x):
    x = layers.Conv2D(4, 3, strides=2)(layers.ZeroPadding2D()(layers.Rescaling(0.5)(x)))
    x = layers.ReLU(6.0)(layers.BatchNormalization(beta_initializer="normal")(x))
    x = x + layers.SeparableConv2D(4, 3, dilation_rate=2, padding="same", activation="swish")(x)
    x = layers.Conv2DTranspose(3, 3, strides=2, padding="same", activation="selu")(x)
    x = layers.AveragePooling2D(3)(layers.UpSampling2D(interpolation="bilinear")(x))
    return layers.Dense(3, activation="softmax")(layers.Flatten()(x))


def sequences(x):
    x = layers.Conv1D(8, 3, padding="causal", activation="softplus")(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True))
    x = layers.MaxPooling1D()(layers.Dense(8, activation="relu")(x))
    return layers.Concatenate()([layers.GlobalAveragePooling1D()(x), x[:, -1]])


def volumes(x):
    x = layers.MaxPooling3D()(layers.Conv3D(3, 2, activation="elu")(x))
    return layers.GlobalMaxPooling3D()(layers.AveragePooling3D(2, padding="same")(x))


@pytest.mark.parametrize(
    ("network", "shape"), [(images, (12, 12, 3)), (sequences, (6, 4)), (volumes, (7, 7, 7, 2))]
)
@pytest.mark.parametrize("batch", [1, None])
def test_a_keras_model_of_only_flex_operators_ends_with_none(network, shape, batch):
    keras.utils.set_random_seed(0)
    start = keras.Input(shape)
    model = keras.Model(start, network(start))
    after = run_passes(converted(model, tf.TensorSpec([batch, *shape]), builtins=False))[0]
    x = weights(batch or 3, *shape)
    assert_computes(after, [x], model(x))
    assert run_passes(after)[0] == after


@needs_shared
@pytest.mark.parametrize("number", range(30, 34))
def test_reported_models_run_in_plain_litert(number):
    (path,) = (SHARED / "models/reports").glob(f"R{number}-*.tflite")
    recorded, inputs = np.load(path.with_suffix(".npz")), circlepass.load(path).main.inputs
    after = circlepass.optimize(path, verify=False).data
    assert_computes(after, [recorded[f"in/{each.name}"] for each in inputs], recorded["out/0"])
