"""Lists in loops that TensorFlow's converter wrote, and outside of loops."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.support import assert_stays, run_passes, weights
from tests.support.flex import assert_computes, converted, flex_model, flex_operators

PASS = "resolve_flex_tensor_lists"
raw = tf.raw_ops
SEQUENCES = {"return_sequences": True}

RNNS = {
    "lstm": lambda: [layers.LSTM(4)],
    "stacked": lambda: [layers.GRU(3, **SEQUENCES), layers.SimpleRNN(3, **SEQUENCES)],
    "bidirectional": lambda: [layers.Bidirectional(layers.LSTM(2, **SEQUENCES)), layers.Dense(2)],
    "masked": lambda: [layers.Masking(), layers.LSTM(2, **SEQUENCES), layers.GRU(2)],
}


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *((name, (None, 5, 3)) for name in RNNS),
        ("masked", (None, None, 3)),
        ("stacked", (2, 5, 3)),
    ],
)
def test_an_rnn_gives_what_keras_does_at_any_open_size(name, shape):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(batch_shape=shape), *RNNS[name]()])
    data = converted(model, tf.TensorSpec(shape))
    assert "TensorListSetItem" in flex_operators(data)
    after = run_passes(data)[0]
    assert run_passes(after)[0] == after
    for sizes in [(1, 1, 3), (4, 7, 3)]:
        x = weights(*(fixed or size for fixed, size in zip(shape, sizes, strict=True)))
        x[-1, 2:] = 0
        assert_computes(after, [x], model(x))


def nested(x):
    def outer(i, rows):
        def inner(j, rows):
            return j + 1, rows.write(3 * j + i, x[i] * tf.cast(j + 1, x.dtype))

        return i + 1, tf.while_loop(lambda j, _: j < 2, inner, [0, rows])[1]

    rows = tf.TensorArray(x.dtype, 7, element_shape=[None, 2])
    return tf.while_loop(lambda i, _: i < 2, outer, [0, rows])[1].stack()


def test_nested_loops_fill_a_list_out_of_order_and_leave_gaps():
    x = weights(2, 3, 2)
    data = converted(nested, tf.TensorSpec([2, None, 2]))
    expected = tf.function(nested, autograph=False)(x)
    assert_computes(run_passes(data)[0], [x], expected)


def reserved(shape, dtype=tf.float32, count=3):
    return raw.TensorListReserve(element_shape=shape, num_elements=count, element_dtype=dtype)


def put(handle, index, item, **attributes):
    return raw.TensorListSetItem(input_handle=handle, index=index, item=item, **attributes)


def taken(handle, index, dtype=tf.float32):
    given = {"element_shape": -1, "element_dtype": dtype}
    return raw.TensorListGetItem(input_handle=handle, index=index, **given)


def stacked(handle, shape=-1, dtype=tf.float32):
    return raw.TensorListStack(input_handle=handle, element_shape=shape, element_dtype=dtype)


def of(x):
    return raw.TensorListFromTensor(tensor=x, element_shape=tf.shape(x)[1:])


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64", "bool"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: stacked(put(reserved(-1, x.dtype), 1, x), dtype=x.dtype),
        lambda x: stacked(put(reserved(tf.shape(x), x.dtype), 2, x), tf.shape(x), x.dtype),
        lambda x: stacked(reserved([-1, 2], x.dtype), tf.shape(x), x.dtype),
        lambda x: stacked(put(of(x), 1, x[0]), dtype=x.dtype),
        lambda x: taken(put(reserved([2], x.dtype), 0, x[1]), 0, x.dtype),
        lambda x: taken(of(x), 2, x.dtype),
        lambda x: raw.TensorListLength(input_handle=of(x)),
    ],
)
def test_lists_outside_a_loop(function, dtype):
    x = (2 * weights(4, 2)).astype(np.int32).astype(dtype)
    after = run_passes(flex_model(function, x, dynamic=[0]))[0]
    assert_computes(after, [x], function(tf.constant(x)))


@pytest.mark.parametrize(
    ("function", "because"),
    [
        (lambda x: taken(put(put(reserved([-1, 2]), 0, x[:1]), 1, x), 0), "may differ in shape"),
        (lambda x: stacked(put(of(x), 9, x[0], resize_if_index_out_of_bounds=True)), "grows"),
        (lambda x: stacked(raw.TensorListPushBack(input_handle=of(x), tensor=x[0])), "PushBack"),
    ],
)
def test_lists_that_stay(function, because):
    assert_stays(flex_model(function, weights(4, 2), dynamic=[0]), PASS, because)


@pytest.mark.parametrize("target", ["gpu", "micro", "ethos-u55"])
def test_a_target_keeps_no_list_that_the_default_removes(target):
    x = weights(2, 3, 2)
    after = run_passes(converted(nested, tf.TensorSpec([2, None, 2])), target=target)[0]
    assert_computes(after, [x], tf.function(nested, autograph=False)(x))
