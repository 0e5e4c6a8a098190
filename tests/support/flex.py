"""Models of Flex operators, written as TensorFlow functions."""

import numpy as np
import tensorflow as tf
from flatbuffers import flexbuffers

from circlepass.ir import FLEX, DType, Value
from tests.support.models import build, ops_of, tensor
from tests.support.parity import run, run_passes


class _Verbatim(str):
    """FlexBuffers take only text, and a NodeDef is none."""

    def encode(self, *_):
        return super().encode("latin1")


def _value_like(result):
    dtype = DType.VARIANT if result.dtype == tf.variant else DType[result.dtype.name.upper()]
    sizes = (
        None if result.shape.rank is None else tuple(-1 if n is None else n for n in result.shape)
    )
    return Value(dtype, sizes)


def flex_model(function, *inputs, dynamic=()):
    """Each operator that `function` calls on arrays like `inputs` becomes a Flex one, as with
    SELECT_TF_OPS alone, but in a thousandth of the time. `dynamic` are the open axes."""
    shapes = [[None if a in dynamic else n for a, n in enumerate(x.shape)] for x in inputs]
    with tf.Graph().as_default() as graph:
        given = [tf.compat.v1.placeholder(x.dtype, s) for x, s in zip(inputs, shapes, strict=True)]
        results = tf.nest.flatten(function(*given))

    def body(op, *parameters):
        values = {each.name: value for each, value in zip(given, parameters, strict=True)}
        for each in graph.get_operations():
            if each.type == "Const":
                values[each.outputs[0].name] = Value.constant(tf.get_static_value(each.outputs[0]))
            elif each.type != "Placeholder":
                operands, like = (
                    [values[t.name] for t in each.inputs],
                    map(_value_like, each.outputs),
                )
                node = op.node(FLEX + each.type, operands, like=[*like])
                stored = _Verbatim(each.node_def.SerializeToString().decode("latin1"))
                node.custom_options = bytes(flexbuffers.Dumps([each.type, stored]))
                values.update(zip((t.name for t in each.outputs), node.outputs, strict=True))
        return [values[each.name] for each in results]

    return build(
        body, *(tensor(_value_like(each).shape, _value_like(each).dtype) for each in given)
    )


def converted(function, *specs, builtins=True):
    """By TensorFlow's converter, which leaves TensorLists to Flex."""
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete])
    sets = tf.lite.OpsSet
    converter.target_spec.supported_ops = [sets.SELECT_TF_OPS, *[sets.TFLITE_BUILTINS] * builtins]
    converter._experimental_lower_tensor_list_ops = False
    return converter.convert()


def flex_operators(data):
    return {kind.removeprefix("Flex") for kind in ops_of(data) if kind.startswith("Flex")}


def assert_computes(data, inputs, expected, tolerance=2e-5):
    """In plain LiteRT, with and without XNNPACK."""
    assert not flex_operators(data), [each.miss.reason for each in run_passes(data)[1].misses]
    for xnnpack in (False, True):
        pairs = zip(run(data, inputs, xnnpack), tf.nest.flatten(expected), strict=True)
        for found, wanted in ((a, np.asarray(b)) for a, b in pairs):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            if wanted.dtype.kind in "fc":
                size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * size)
            else:
                np.testing.assert_array_equal(found, wanted)
