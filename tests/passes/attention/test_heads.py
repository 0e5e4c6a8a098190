import pytest

from circlepass.ir import Activation
from tests.support import assert_fires, assert_stays, build, ops_of, run_passes, weights

PASS = "fuse_attention_heads"

PIECES = {
    "split": lambda op, x: op.node("SPLIT", [0, x], {"num_splits": 3}).outputs,
    "unpack": lambda op, x: op.node("UNPACK", [x], {"num": 3, "axis": 0}).outputs,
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


@pytest.mark.parametrize(
    "body",
    [
        lambda op, a, b: packed(op, unrolled(op, a, b, order=(0, 2, 1))),
        lambda op, a, b: packed(op, unrolled(op, a, b)[::-1]),
        lambda op, a, b: packed(op, unrolled(op, a, b)[:2]),
        lambda op, a, b: packed(op, unrolled(op, a, b), axis=1),
        lambda op, a, b: packed(op, unrolled(op, a, b, bias=weights(3))),
        lambda op, a, b: packed(op, unrolled(op, a, b, fused_activation_function=Activation.RELU)),
        lambda op, a, b: [packed(op, heads := unrolled(op, a, b)), heads[1]],
        lambda op, a, b: packed(
            op,
            [
                op.BATCH_MATMUL(*(op.SLICE(x, [0, n, 0], [3, 1, 3]) for x in (a, b)), adj_y=True)
                for n in range(3)
            ],
        ),
    ],
)
def test_other_arrangements_stay(body):
    assert_stays(build(body, (3, 3, 3), (3, 3, 3)), PASS)


def test_the_default_pipeline_leaves_the_batch_as_it_was():
    def body(op, a, b):
        heads = unrolled(op, op.RESHAPE(a, [3, 2, 4]), op.RESHAPE(b, [3, 4, 5]), transposes=True)
        return op.RESHAPE(packed(op, heads), [1, 3, 2, 5])

    assert ops_of(run_passes(build(body, (1, 3, 2, 4), (1, 3, 4, 5)))[0]) == {"BATCH_MATMUL": 1}
