"""Keras, through TensorFlow's converter, into circlepass. Needs the extra [tensorflow]."""

import keras
import tensorflow as tf

import circlepass


def gelu(x):
    return x * (0.5 * (1 + tf.math.erf(x / 2**0.5)))


model = keras.Sequential(
    [keras.Input((16,)), keras.layers.Dense(64, activation=gelu), keras.layers.Dense(4)]
)
converter = tf.lite.TFLiteConverter.from_keras_model(model)
converter.allow_custom_ops = True  # Lets the Erf through, for circlepass to remove.

result = circlepass.optimize(converter.convert())
result.save("keras.tflite")
print(result.report)
