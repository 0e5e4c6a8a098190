"""Exports examples/bert.tflite: a small BERT with seeded weights, through TensorFlow's converter.

Its GELU is spelt as older releases of transformers spell it, which the converter leaves as a chain
around a Flex Erf.
"""

import math
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 128, 64, 48, 4, 2


class Bert(tf.Module):
    def __init__(self):
        self.parameters = {}
        self.rng = np.random.default_rng(0)

    def parameter(self, name, *shape, mean=0.0, spread=0.1):
        if name not in self.parameters:
            with tf.init_scope():
                numbers = self.rng.normal(mean, spread, shape).astype(np.float32)
                self.parameters[name] = tf.Variable(numbers, name=name)
        return self.parameters[name]

    def dense(self, name, x, units):
        with tf.name_scope(name):
            kernel = self.parameter(
                f"{name}/kernel", x.shape[-1], units, spread=x.shape[-1] ** -0.5
            )
            return tf.nn.bias_add(tf.tensordot(x, kernel, 1), self.parameter(f"{name}/bias", units))

    def norm(self, name, x):
        with tf.name_scope(name):
            mean, variance = tf.nn.moments(x, [2], keepdims=True)
            shift = self.parameter(f"{name}/beta", WIDTH)
            scale = self.parameter(f"{name}/gamma", WIDTH, mean=1)
            return tf.nn.batch_normalization(x, mean, variance, shift, scale, 1e-12)

    def attention(self, name, x, mask):
        def heads(role):
            split = tf.reshape(self.dense(f"{name}/{role}", x, WIDTH), [1, LENGTH, HEADS, -1])
            return tf.transpose(split, [0, 2, 1, 3])

        scores = tf.matmul(heads("query"), heads("key"), transpose_b=True)
        weights = tf.nn.softmax(scores / math.sqrt(WIDTH / HEADS) + mask + 1e-9)
        mixed = tf.transpose(tf.matmul(weights, heads("value")), [0, 2, 1, 3])
        return self.dense(f"{name}/output", tf.reshape(mixed, [1, LENGTH, WIDTH]), WIDTH)

    def feed_forward(self, name, x):
        x = self.dense(f"{name}/up", x, 4 * WIDTH)
        with tf.name_scope(f"{name}/gelu"):
            x = x * (0.5 * (1 + tf.math.erf(x / math.sqrt(2))))
        return self.dense(f"{name}/down", x, WIDTH)

    def __call__(self, input_ids, attention_mask):
        words = tf.gather(self.parameter("words", VOCABULARY, WIDTH, spread=1), input_ids)
        x = self.norm("embedding", words + self.parameter("positions", 1, LENGTH, WIDTH))
        mask = (1 - tf.cast(tf.reshape(attention_mask, [1, 1, 1, LENGTH]), tf.float32)) * -10000
        for name in (f"layer{number}" for number in range(LAYERS)):
            x = self.norm(f"{name}/norm1", x + self.attention(name, x, mask))
            x = self.norm(f"{name}/norm2", x + self.feed_forward(name, x))
        return {"last_hidden_state": x}


def main():
    model = Bert()
    specs = [tf.TensorSpec([1, LENGTH], tf.int32, name) for name in ("input_ids", "attention_mask")]
    signature = tf.function(model.__call__, autograph=False).get_concrete_function(*specs)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(model, folder, signature)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        sets = tf.lite.OpsSet
        converter.target_spec.supported_ops = [sets.TFLITE_BUILTINS, sets.SELECT_TF_OPS]
        (Path(__file__).parents[1] / "examples" / "bert.tflite").write_bytes(converter.convert())
    rng = np.random.default_rng(0)
    masks = np.arange(LENGTH) < rng.integers(8, LENGTH + 1, (32, 1, 1))
    samples = {
        "input_ids": rng.integers(0, VOCABULARY, masks.shape) * masks,
        "attention_mask": masks,
    }
    path = Path(__file__).parents[1] / "examples" / "bert_samples.npz"
    np.savez_compressed(path, **{name: np.int32(each) for name, each in samples.items()})


if __name__ == "__main__":
    main()
