"""The proof of a memory plan refuses each kind of wrong overlap."""

import pytest

from circlepass.errors import MismatchError
from circlepass.verify.device.memory_plan import prove_plan
from tests.support import weights
from tests.support.models import graph_of

SHAPE, SIZE = (1, 4, 4, 4), 256
ONE = {"stride_h": 1, "stride_w": 1}


def prove(body, offsets):
    """The offsets are for the input, and then for each result in turn."""
    graph = graph_of(body, SHAPE)
    values = [*graph.inputs, *(value for node in graph.nodes for value in node.outputs)]
    graph.set_plan(dict(zip(values, offsets, strict=True)))
    prove_plan(graph)


def rows(op, x):
    return op.SLICE(x, [0, 1, 0, 0], [1, 2, 4, 4])


def halves(op, x):
    first, second = op.node("SPLIT", [1, x], {"num_splits": 2}).outputs
    return op.CONCATENATION(second, first, axis=1)


@pytest.mark.parametrize(
    ("body", "right", "wrong"),
    [
        (lambda op, x: op.CONV_2D(x, weights(1, 1, 1, 4), weights(1), **ONE), [0, SIZE], [0, 0]),
        (lambda op, x: op.TANH(x), [0, 0], [0, 16]),
        (lambda op, x: op.TANH(x), [16, 16], [8, 8]),
        (lambda op, x: [op.TANH(x), x], [0, SIZE], [0, 0]),
        (lambda op, x: op.ADD(op.TANH(x), x), [0, SIZE, 0], [0, 0, SIZE]),
        (lambda op, x: op.ADD(x, weights(2, 4, 4, 4)), [0, SIZE], [0, 0]),
        (lambda op, x: op.TRANSPOSE(x, [0, 2, 1, 3]), [0, SIZE], [0, 0]),
        (rows, [0, 64], [0, 0]),
        (lambda op, x: [rows(op, x), op.TANH(x)], [0, 64, SIZE], [0, 64, 0]),
        (lambda op, x: op.SLICE(x, [0, 0, 0, 0], [1, 4, 2, 4]), [0, SIZE], [0, 0]),
        (halves, [0, 0, 128, SIZE], [0, 0, 128, 0]),
        (halves, [0, SIZE, 128, 128], [0, 128, 0, SIZE]),
    ],
)
def test_a_plan_is_proved_only_if_it_is_right(body, right, wrong):
    prove(body, right)
    with pytest.raises(MismatchError, match="memory plan"):
        prove(body, wrong)
