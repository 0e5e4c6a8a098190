import pytest

from circlepass.ir import DType
from tests.support import (
    SHARED,
    SILENT,
    assert_fires,
    assert_stays,
    build,
    needs_shared,
    ops_of,
    run_passes,
    weights,
)

PASS = "share_dynamic_sizes"


def positions(op, x, axis):
    shape = op.SHAPE(x, out_type=DType.INT32)
    return op.RANGE(0, op.STRIDED_SLICE(shape, [axis], [axis + 1], [1], shrink_axis_mask=1), 1)


def test_the_scores_are_as_long_as_the_input():
    def body(op, x):
        q, k = op.node("SPLIT", [-1, x], {"num_splits": 2}).outputs
        scores = op.BATCH_MATMUL(q, k, adj_y=True)
        return positions(op, x, 1), positions(op, scores, 2)

    leaves = {"SHAPE": 1, "STRIDED_SLICE": 1, "RANGE": 2}
    assert_fires(build(body, (-1, -1, 8)), PASS, leaves, inputs=[weights(2, 5, 8)])


@pytest.mark.parametrize(
    "other",
    [
        lambda op, x, y: y,
        lambda op, x, y: op.ADD(x, y),
        lambda op, x, y: op.TRANSPOSE(x, [1, 0, 2]),
        lambda op, x, y: op.node("SPLIT", [1, x], {"num_splits": 2}).outputs[1],
    ],
)
def test_sizes_that_may_differ_stay_apart(other):
    def body(op, x, y):
        return positions(op, x, 1), positions(op, other(op, x, y), 1)

    assert_stays(build(body, (-1, -1, 8), (-1, -1, 8)), PASS, SILENT)


@needs_shared
def test_gpt2_with_dynamic_shapes_builds_its_causal_mask_once():
    data = (SHARED / "models/exporters/tf222_gpt2_dynshape.tflite").read_bytes()
    assert [ops_of(each)["GREATER_EQUAL"] for each in (data, run_passes(data)[0])] == [2, 1]
