import numpy as np
import pytest

from circlepass.formats import load
from circlepass.ir import Buffer, DType, Model, Quantization, Value
from circlepass.passes.canonicalize.cleanup.duplicate_constants import DuplicateConstants
from tests.support import SILENT, assert_fires, assert_stays, build, weights
from tests.support.models import graph_of

MERGE = "remove_duplicate_const"
MEGABYTE = 1 << 20


class Meter:
    read = 0

    def will_read(self, view):
        self.read += view.size


def reading(*constants):
    return graph_of(lambda op: [op.ZEROS_LIKE(each) for each in constants])


def test_the_first_of_equal_constants_serves_all():
    def body(op, x):
        first, second = (Value.constant(weights(4), name) for name in ("first", "second"))
        return op.MUL(op.ADD(x, first), second)

    after = load(assert_fires(build(body, (4,)), MERGE))
    assert [value.name for value in after.main.values if value.buffer] == ["first"]


@pytest.mark.parametrize(
    "other",
    [
        Value.constant(np.float32([0.0, -0.0])),
        Value.constant(np.zeros((1, 2), np.float32)),
        Value.constant(np.zeros(2, np.int32)),
        Value.constant(np.zeros(2, np.float32), None, Quantization.of(0.5)),
        Value(DType.FLOAT32, (2,), buffer=Buffer.of(bytes(8)), sparsity={"block_map": (0,)}),
        Value(DType.FLOAT32, (2,), buffer=Buffer.of(bytes(8)), opaque=True),
        Value(DType.FLOAT32, (2,), buffer=Buffer.of(bytes(8)), is_variable=True),
        Value(DType.FLOAT32, (2,), buffer=Buffer.of(bytes(8)), pinned=True),
    ],
)
def test_constants_that_differ_in_any_way_stay(other):
    model = Model("tflite", [reading(np.zeros(2, np.float32), other)])
    assert not DuplicateConstants().apply(model)


def test_constant_outputs_stay():
    def body(op, x):
        first, second = op.constant(weights(4)), op.constant(weights(4))
        return op.ADD(first, second), first, second

    assert_stays(build(body, (4,)), MERGE, SILENT)


def test_graphs_share_the_bytes_and_keep_their_own_tensors():
    first, second = Value.constant(weights(4)), Value.constant(weights(4))
    model = Model("tflite", [reading(first), reading(second)])
    assert DuplicateConstants().apply(model)
    assert model.graphs[1].nodes[0].inputs == [second]
    assert second.buffer is first.buffer
    assert not DuplicateConstants().apply(model)


@pytest.mark.parametrize(
    ("differs_at", "most_read"), [(0, MEGABYTE), (1000, 9 * MEGABYTE), (-1000, 33 * MEGABYTE)]
)
def test_large_weights_are_read_no_further_than_they_agree(differs_at, most_read):
    meter, arrays = Meter(), np.zeros((2, 16 * MEGABYTE), np.uint8)
    arrays[1, differs_at] = 1
    values = [Value(DType.UINT8, each.shape, buffer=Buffer(each, meter)) for each in arrays]
    assert not DuplicateConstants().apply(Model("tflite", [reading(*values)]))
    assert meter.read <= most_read
