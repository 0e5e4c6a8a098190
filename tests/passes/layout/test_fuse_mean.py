import pytest

from circlepass.ir import DType
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, tensor

SHAPE = (-1, 3, 4, 5)


def means(first, second, keep_first, keep_second):
    return lambda op, x: op.MEAN(
        op.MEAN(x, first, keep_dims=keep_first), second, keep_dims=keep_second
    )


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    ("first", "second"), [([1], [2]), ([1], [-1]), ([-1, 3], [-2]), ([1], [1])]
)
def test_means_merge(first, second, keep):
    assert_fires(build(means(first, second, keep, keep), SHAPE), "fuse_mean_with_mean", {"MEAN": 1})


@pytest.mark.parametrize("keep", [False, True])
def test_means_that_differ_in_kept_axes_merge(keep):
    after = assert_fires(build(means([1], [2], keep, not keep), SHAPE), "fuse_mean_with_mean")
    assert ops_of(after) == {"MEAN": 1, "RESHAPE": 1}


@pytest.mark.parametrize(
    ("x", "because"),
    [(tensor(SHAPE, DType.INT32), "not float32"), (tensor(SHAPE, DType.INT8, 0.1), "quantized")],
)
def test_integer_means_keep_their_rounding(x, because):
    def body(op, x):
        inner = op.MEAN(op.TRANSPOSE(x, [0, 3, 1, 2]), [2, 3], like=x)
        return op.MEAN(inner, [1], like=x)

    assert_stays(build(body, x), "fuse_mean_with_mean", because)
    assert_stays(build(body, x), "fuse_transpose_with_mean", "rounds differently")


@pytest.mark.parametrize("name", ["fuse_mean_with_mean", "fuse_transpose_with_mean"])
def test_what_others_read_stays(name):
    def body(op, x):
        moved = op.TRANSPOSE(x, [0, 3, 1, 2])
        inner = op.MEAN(moved, [2, 3])
        return op.MEAN(inner, [1]), op.NEG(inner), op.NEG(moved)

    assert_stays(build(body, SHAPE), name, "used elsewhere")


@pytest.mark.parametrize("name", ["fuse_mean_with_mean", "fuse_transpose_with_mean"])
def test_computed_axes_stay(name):
    def body(op, x, axes):
        like = tensor((-1,) * 4)
        inner = op.MEAN(op.TRANSPOSE(x, [0, 3, 1, 2]), axes, keep_dims=True, like=like)
        return op.MEAN(inner, [1])

    assert_stays(build(body, SHAPE, tensor((1,), DType.INT32)), name, "not listed in a constant")


def transposed(axes, kind="MEAN", keep=False):
    def body(op, x):
        return op.call(kind, op.TRANSPOSE(x, [0, 3, 1, 2]), axes, keep_dims=keep)

    return build(body, SHAPE)


@pytest.mark.parametrize("kind", ["MEAN", "REDUCE_MAX"])
@pytest.mark.parametrize("axes", [[2, 3], [1], [1, -1], [1, 1, -3]])
def test_transpose_goes(axes, kind):
    assert_fires(transposed(axes, kind), "fuse_transpose_with_mean", {kind: 1})


def test_kept_axes_leave_a_reshape():
    data = transposed([2, 3], keep=True)
    assert_fires(data, "fuse_transpose_with_mean", {"MEAN": 1, "RESHAPE": 1})


@pytest.mark.parametrize("axes", [[3], [0], [2, 2]])
def test_a_transpose_that_shows_stays(axes):
    assert_stays(transposed(axes), "fuse_transpose_with_mean", SILENT)
