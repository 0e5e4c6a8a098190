"""Each proof is held against LiteRT: no input that it rules out runs, with or without XNNPACK."""

from itertools import product

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from circlepass.analysis.enforced import Bound
from circlepass.analysis.resizing import resizable
from circlepass.formats import load
from circlepass.ir import DYNAMIC
from tests.support import build, weights

STRIDE_1, STRIDE_2 = ({"stride_h": n, "stride_w": n} for n in (1, 2))


def conv(op, x, **options):
    return op.CONV_2D(x, weights(2, 1, 1, x.shape[3]), weights(2), **options)


def beside_a_constant(op, x, axis=3):
    return op.CONCATENATION(x, weights(*x.shape), axis=axis)


def pieces(op, name, operands, **options):
    return op.node(name, operands, options).outputs


# For each axis of the input: "=" is enforced, ">" and "<" are at least and at most, "." is free.
CASES = {
    "a reshape fixes only the product": (lambda op, x: op.RESHAPE(x, [6]), (1, 2, 3), ">.."),
    "a reshape of one axis": (lambda op, x: op.RESHAPE(x, [2, 2]), (4,), "="),
    "a reshape that works out a size": (lambda op, x: op.RESHAPE(x, [-1, 3]), (2, 3), ".."),
    "a broadcast lets 1 through": (lambda op, x: op.ADD(x, weights(2, 3)), (1, 2, 3), ".<<"),
    "a broadcast and a product": (
        lambda op, x: [op.ADD(x, weights(2, 3)), op.RESHAPE(op.TANH(x), [6])],
        (2, 3),
        "==",
    ),
    "XNNPACK lets a slice reach past the end": (
        lambda op, x: op.SLICE(x, [0, 1], [1, 2]),
        (2, 3),
        "..",
    ),
    "a strided slice refuses nothing": (
        lambda op, x: op.STRIDED_SLICE(x, [0, 0], [2, 3], [1, 1]),
        (2, 3),
        "..",
    ),
    "a concatenation": (lambda op, x: beside_a_constant(op, x, 1), (1, 2, 3), "=.="),
    "the sum of a concatenation": (
        lambda op, x: op.RESHAPE(beside_a_constant(op, x, 1), [12]),
        (2, 3),
        "==",
    ),
    "a pack": (lambda op, x: op.PACK(x, weights(2, 3), values_count=2), (2, 3), "=="),
    "a convolution takes groups": (lambda op, x: conv(op, x, **STRIDE_1), (1, 1, 2, 2), "...>"),
    "a depthwise one takes divisors": (
        lambda op, x: op.DEPTHWISE_CONV_2D(
            x, weights(1, 1, 1, 2), weights(2), depth_multiplier=1, **STRIDE_1
        ),
        (1, 1, 2, 2),
        "...<",
    ),
    "a transposed one": (
        lambda op, x: op.TRANSPOSE_CONV([1, 2, 2, 3], weights(3, 1, 1, 2), x, **STRIDE_1),
        (1, 2, 2, 2),
        "...=",
    ),
    "a stride maps two sizes to one": (
        lambda op, x: beside_a_constant(op, conv(op, x, **STRIDE_2)),
        (1, 3, 4, 1),
        "=><>",
    ),
    "padding": (
        lambda op, x: beside_a_constant(op, op.PAD(x, [[1, 1], [0, 0]]), 1),
        (2, 3),
        "=.",
    ),
    "a layer that regroups": (
        lambda op, x: op.FULLY_CONNECTED(x, weights(5, 3), None),
        (2, 3),
        "..",
    ),
    "a layer that keeps axes": (
        lambda op, x: op.FULLY_CONNECTED(x, weights(5, 3), None, keep_num_dims=True),
        (2, 3),
        ".=",
    ),
    "a product": (lambda op, x: op.BATCH_MATMUL(x, weights(2, 5), adj_x=True), (2, 3), "=."),
    "a squeeze": (lambda op, x: op.SQUEEZE(x, squeeze_dims=[0]), (1, 3), "=."),
    "an unpack": (lambda op, x: pieces(op, "UNPACK", [x], num=2), (2, 3), "=."),
    "an uneven split": (
        lambda op, x: pieces(op, "SPLIT_V", [x, [1, 2], 1], num_splits=2),
        (2, 3),
        ".=",
    ),
    "a split with a rest": (
        lambda op, x: pieces(op, "SPLIT_V", [x, [1, -1], 1], num_splits=2),
        (2, 3),
        "..",
    ),
    "a broadcast by name": (lambda op, x: op.BROADCAST_TO(x, [2, 3]), (1, 3), ".<"),
    "a softmax": (lambda op, x: op.RESHAPE(op.SOFTMAX(x, beta=1), [3]), (3,), "="),
}


def runs(data, shape, resolver):
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=resolver)
    try:
        interpreter.resize_tensor_input(0, shape)
        interpreter.allocate_tensors()
        interpreter.set_tensor(0, np.zeros(shape, np.float32))
        interpreter.invoke()
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("case", CASES)
def test_what_is_proved_is_enforced(case):
    body, declared, expected = CASES[case]
    data = build(body, declared)
    facts = {(axis, bound) for _, axis, bound in resizable(load(data).main).bounds}
    found = [[(axis, bound) in facts for bound in Bound] for axis in range(len(declared))]
    assert "".join(".><="[least + 2 * most] for least, most in found) == expected
    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        assert runs(data, declared, resolver)
        for shape in product(*({1, size, size + 1, 2 * size} for size in declared)):
            if any((shape[axis] - declared[axis]) * bound > 0 for axis, bound in facts):
                assert not runs(data, shape, resolver), (shape, resolver)


def test_a_size_behind_a_stride_is_enforced_where_the_input_is_not():
    data = build(lambda op, x: beside_a_constant(op, conv(op, x, **STRIDE_2)), (1, 3, 4, 1))
    graph = load(data).main
    shapes = resizable(graph).shapes
    assert shapes[graph.inputs[0]] == (1, DYNAMIC, DYNAMIC, DYNAMIC)
    assert shapes.get(graph.nodes[0].output, (1, 2, 2, 2)) == (1, 2, 2, 2)
    assert graph.inputs[0].shape == (1, 3, 4, 1)


def test_shapes_that_do_not_fit_do_not_end_the_analysis():
    graph = load(build(lambda op, x: op.ADD(op.RESHAPE(x, [-1, 8]), weights(8)), (2, 8))).main
    graph.nodes[1].inputs[1].shape = (12,)
    assert resizable(graph).shapes[graph.outputs[0]] == (DYNAMIC, 8)
