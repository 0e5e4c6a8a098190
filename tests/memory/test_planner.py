"""Memory plans, run in the tflite-micro wheel."""

import numpy as np
import pytest

from circlepass.formats import load, pack
from circlepass.ir import DType
from circlepass.memory.planner import Planner
from circlepass.ops import BINARY
from circlepass.targets.micro.arena import arena_of
from circlepass.targets.micro.builds import WHEEL
from circlepass.targets.micro.in_place import IN_PLACE
from tests.support import build, tensor, weights
from tests.support.fitting import bits_in_micro, planned
from tests.support.random_graphs.convnets import network

SHAPE, BYTES = (1, 16, 16, 4), 4096


def planned_bytes(data):
    """The planned part under the new plan, which has to give the same bits."""
    result = planned(load(data))
    assert bits_in_micro(result) == bits_in_micro(data)
    return arena_of(load(result)).layouts[WHEEL].planned


def in_place(name):
    def body(op, x):
        if name == "QUANTIZE":
            return op.QUANTIZE(x, like=tensor(x.shape, DType.UINT8, 0.3, 100))
        is_binary = name in BINARY or name == "PRELU"
        source = op.ABS(x) if "SQRT" in name else x
        return op.call(
            name,
            source,
            *[weights(4)] * is_binary,
            **{"alpha": 0.2} if name == "LEAKY_RELU" else {},
        )

    return build(body, tensor((4, 16, 16, 4), DType.INT8, 0.1) if name == "QUANTIZE" else SHAPE)


@pytest.mark.parametrize("name", sorted(IN_PLACE))
def test_an_elementwise_result_takes_the_place_of_its_operand(name):
    assert planned_bytes(in_place(name)) == BYTES


@pytest.mark.parametrize(
    "body",
    [
        lambda op, x: op.RESHAPE(x, [256, 4]),
        lambda op, x: op.SQUEEZE(x, squeeze_dims=[0]),
        lambda op, x: op.EXPAND_DIMS(x, 0),
        lambda op, x: op.SLICE(x, [0, 3, 0, 0], [1, 12, 16, 4]),
        lambda op, x: op.STRIDED_SLICE(x, [0, 3, 0, 0], [0] * 4, [1] * 4, end_mask=15),
        lambda op, x: op.node("SPLIT", [1, x], {"num_splits": 4}).outputs,
        lambda op, x: op.node("SPLIT_V", [x, [5, 11], 1], {"num_splits": 2}).outputs,
    ],
)
def test_a_view_stays_where_it_is(body):
    assert planned_bytes(build(body, SHAPE)) == BYTES


def test_rows_are_written_where_they_will_be_joined():
    data = build(lambda op, a, b: op.CONCATENATION(op.TANH(a), b, axis=1), SHAPE, SHAPE)
    assert planned_bytes(data) == 2 * BYTES


@pytest.mark.parametrize(
    ("body", "copies"),
    [
        (lambda op, x: [op.TANH(x), x], 2),
        (lambda op, x: op.ADD(op.TANH(x), x), 2),
        (lambda op, x: [op.RESHAPE(x, [256, 4]), op.TANH(x)], 2),
        (lambda op, x: op.CONCATENATION(x, x, axis=1), 2),
        (lambda op, x: op.CONCATENATION(x, op.TANH(x), axis=3), 4),
        (lambda op, x: op.SLICE(x, [0, 0, 8, 0], [1, 16, 8, 4]), 1.5),
        (lambda op, x: op.TRANSPOSE(x, [0, 2, 1, 3]), 2),
    ],
    ids=["output", "later_reader", "live_view", "twice", "channels", "columns", "transpose"],
)
def test_bytes_that_are_still_needed_are_not_shared(body, copies):
    assert planned_bytes(build(body, SHAPE)) == copies * BYTES


def test_a_convolution_never_overlaps_its_input():
    data = network(lambda net, x: net.conv(x, 16, (1, 1)), (1, 16, 16, 16))
    assert planned_bytes(data) == 2 * BYTES


def test_a_view_that_would_not_be_aligned_is_a_copy():
    data = build(lambda op, x: op.SLICE(x, [1], [1020]), (1024,))
    assert planned_bytes(data) == BYTES + 4080


def test_there_is_no_plan_for_sizes_that_a_kernel_would_correct():
    model = load(build(lambda op, x: op.TANH(op.GATHER(x, np.int32([0, 1, 0]))), SHAPE))
    for node in model.main.nodes:
        node.output.resize(SHAPE)
    Planner(model).apply()
    assert not model.memory_plan


def test_an_edit_ends_the_plan():
    model = load(planned(load(in_place("TANH"))))
    assert model.memory_plan
    model.main.set_interface(model.main.inputs, [*model.main.outputs, *model.main.inputs])
    assert not load(pack(model).to_bytes()).metadata
