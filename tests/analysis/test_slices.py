import numpy as np
import pytest

from circlepass.analysis.slices import read_block, read_cut
from tests.support import build, run, weights
from tests.support.models import graph_of

SHAPE = (4, 5, 6)


def piece(op, kind, operands, place, **options):
    return op.node(kind, operands, options).outputs[place]


BLOCKS = [
    lambda op, x: op.SLICE(x, [1, 0, 2], [2, -1, 3]),
    lambda op, x: op.STRIDED_SLICE(x, [-3, 1], [99, 0], [1, 1], end_mask=2),
    lambda op, x: op.STRIDED_SLICE(x, [0, -1], [0, 0], [1, 1], ellipsis_mask=1, shrink_axis_mask=2),
    lambda op, x: op.GATHER(x, [[2, 3]], axis=-2),
    lambda op, x: piece(op, "SPLIT", [-1, x], 2, num_splits=3),
    lambda op, x: piece(op, "SPLIT_V", [x, [1, -1, 2], 1], 1, num_splits=3),
    lambda op, x: piece(op, "UNPACK", [x], 3, num=5, axis=-2),
]


@pytest.mark.parametrize("body", BLOCKS)
def test_a_block_holds_what_litert_takes(body):
    block, x = read_block(graph_of(body, SHAPE).outputs[0]), weights(*SHAPE)
    taken = x[tuple(slice(b, b + n) for b, n in zip(block.begin, block.size, strict=True))]
    np.testing.assert_array_equal(run(build(body, SHAPE), [x])[0].ravel(), taken.ravel())


@pytest.mark.parametrize(
    "body",
    [
        lambda op, x: op.STRIDED_SLICE(x, [0, 0], [0, 5], [1, 2], end_mask=1),
        lambda op, x: op.STRIDED_SLICE(x, [0, 4], [0, 0], [1, -1], end_mask=1),
        lambda op, x: op.STRIDED_SLICE(x, [0, 0], [4, 2], [1, 1]),
        lambda op, x: op.GATHER(x, [2, 1], axis=1),
        lambda op, x: piece(op, "SPLIT", [0, x], 0, num_splits=2),
    ],
)
def test_gaps_another_order_or_a_part_of_a_dynamic_axis_are_no_block(body):
    assert read_block(graph_of(body, (-1, 5, 6)).outputs[0]) is None


def test_a_cut_spans_all_other_axes():
    def cut(begin):
        return read_cut(graph_of(lambda op, x: op.SLICE(x, begin, [-1] * 3), (-1, 5, 6)).outputs[0])

    assert (cut([0, 2, 0]).axis, cut([0, 2, 0]).start, cut([0, 2, 0]).stop) == (1, 2, 5)
    assert cut([0, 2, 1]) is None
