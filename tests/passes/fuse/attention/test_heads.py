import pytest

from circlepass.ir import Activation
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, run_passes, weights
from tests.support.resizing import with_fixed_sizes

PASS = "fuse_attention_heads"

PIECES = {
    "split": lambda op, x: op.node("SPLIT", [0, x], {"num_splits": 3}).outputs,
    "unpack": lambda op, x: op.node("UNPACK", [x], {"num": 3, "axis": 0}).outputs,
    "gather": lambda op, x: [op.GATHER(x, n, axis=0) for n in range(3)],
    "index": lambda op, x: [
        op.STRIDED_SLICE(x, [n], [n + 1], [1], shrink_axis_mask=1) for n in range(3)
    ],
    "slice": lambda op, x: [op.SLICE(x, [n, 0, 0], [1, *x.shape[1:]]) for n in range(3)],
}


def unrolled(op, a, b, cut="split", transposes=False, order=(0, 1, 2), bias=None, **options):
    """As TensorFlow 2.13 spells a BATCH_MATMUL."""
    lefts, rights = PIECES[cut](op, a), [op.RESHAPE(p, b.shape[1:]) for p in PIECES[cut](op, b)]
    if transposes:
        rights = [op.TRANSPOSE(each, [1, 0]) for each in rights]
    return [op.FULLY_CONNECTED(lefts[n], rights[m], bias, **options) for n, m in enumerate(order)]


def packed(op, heads, axis=0):
    return op.PACK(*heads, values_count=len(heads), axis=axis)


@pytest.mark.parametrize("format", ["tflite", "circle"])
@pytest.mark.parametrize("cut", PIECES)
@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(4, 4, 4), (2, 5, 6), (1, 4, 1)])
def test_heads_roll_up(rows, depth, columns, transposes, cut, format):
    right = (3, depth, columns) if transposes else (3, columns, depth)

    def body(op, a, b):
        return packed(op, unrolled(op, a, b, cut, transposes))

    assert_fires(build(body, (3, rows, depth), right, format=format), PASS, {"BATCH_MATMUL": 1})


def test_heads_may_share_an_operand_and_be_concatenated():
    def body(op, a, b):
        return op.CONCATENATION(*(op.BATCH_MATMUL(p, b) for p in PIECES["split"](op, a)), axis=0)

    assert_fires(build(body, (3, 2, 4), (1, 4, 5)), PASS, {"BATCH_MATMUL": 1})


RELU = {"fused_activation_function": Activation.RELU}


def of_inner_slices(op, a, b):
    rows = [[op.SLICE(x, [0, n, 0], [3, 1, 3]) for x in (a, b)] for n in range(3)]
    return packed(op, [op.BATCH_MATMUL(*each, adj_y=True) for each in rows])


@pytest.mark.parametrize(
    ("body", "because"),
    [
        (lambda op, a, b: packed(op, unrolled(op, a, b, order=(0, 2, 1))), "the next slice"),
        (lambda op, a, b: packed(op, unrolled(op, a, b)[::-1]), SILENT),
        (lambda op, a, b: packed(op, unrolled(op, a, b)[:2]), SILENT),
        (lambda op, a, b: packed(op, unrolled(op, a, b), axis=1), "inner axis"),
        (lambda op, a, b: packed(op, unrolled(op, a, b, bias=weights(3))), SILENT),
        (lambda op, a, b: packed(op, unrolled(op, a, b, **RELU)), "fused RELU"),
        (lambda op, a, b: [packed(op, heads := unrolled(op, a, b)), heads[1]], "graph output"),
        (of_inner_slices, SILENT),
    ],
)
def test_other_arrangements_stay(body, because):
    assert_stays(build(body, (3, 3, 3), (3, 3, 3)), PASS, because)


def test_the_default_pipeline_leaves_the_batch_as_it_was():
    def body(op, a, b):
        heads = unrolled(op, op.RESHAPE(a, [3, 2, 4]), op.RESHAPE(b, [3, 4, 5]), transposes=True)
        return op.RESHAPE(packed(op, heads), [1, 3, 2, 5])

    data = with_fixed_sizes(build(body, (1, 3, 2, 4), (1, 3, 4, 5)))
    assert ops_of(run_passes(data)[0]) == {"BATCH_MATMUL": 1}
