import numpy as np

from circlepass.analysis.ranges import Ranges
from circlepass.ir import DType
from circlepass.passes.common.low_rank import cast
from tests.support import assert_fires, build, ops_of, run, tensor, weights
from tests.support.models import graph_of

IDS = tensor((4,), DType.INT64)
TABLE = weights(64, 3)


def corners(op, *offsets):
    """A bicubic resize adds each of four rows to each of four columns."""
    return [op.GATHER(TABLE, op.ADD(row, column)) for row in offsets[:4] for column in offsets[4:]]


def test_a_value_is_not_searched_once_for_each_path_to_it(monkeypatch):
    graph, searched, search = graph_of(corners, *[IDS] * 8), [], Ranges._find_needed

    def counted(self, value, depth):
        searched.append(value)
        assert len(searched) < 1000
        return search(self, value, depth)

    monkeypatch.setattr(Ranges, "_find_needed", counted)
    assert Ranges().of(graph.nodes[0].output) == (0, 63)
    assert not Ranges().fits_int32(graph.inputs[0])


def test_huge_terms_of_a_valid_index_do_not_wrap_around():
    rows = [np.arange(4) + 2**40 + 2**31 + 8 * n for n in range(4)]
    columns = [np.full(4, n - 2**40 - 2**31) for n in range(4)]
    inputs = [*rows, *columns]
    after = assert_fires(build(corners, *[IDS] * 8), None, target="gpu", inputs=inputs)
    np.testing.assert_array_equal(run(after, inputs)[-1], TABLE[27:31])


def test_a_value_that_is_both_table_and_index_is_converted_once():
    def body(op, ids):
        for _ in range(24):
            ids = op.GATHER(ids, ids)
        return cast(op, ids, DType.FLOAT32)

    after = assert_fires(build(body, IDS), "narrow_int64", target="gpu")
    assert ops_of(after)["GATHER"] <= 2 * 24
