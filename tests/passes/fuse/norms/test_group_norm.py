import pytest

from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, weights
from tests.support.resizing import with_fixed_sizes

PASS = "keep_group_norm_channels_last"
IMAGE = (2, 4, 5, 12)


def moments(op, groups, axes):
    mean = op.MEAN(groups, axes, keep_dims=True)
    centred = op.SUB(groups, mean)
    variance = op.MEAN(op.MUL(centred, centred), axes, keep_dims=True)
    return mean, centred, op.RSQRT(op.ADD(variance, 1e-5))


def folded(op, x, axes=(2, 3), order=(0, 3, 1, 2)):
    """As PyTorch lowers it: one scale and one shift for each channel."""
    first = op.TRANSPOSE(x, order)
    mean, _, inverse = moments(op, op.RESHAPE(first, [x.shape[0], 3, 4, 20]), axes)
    scale = op.MUL(inverse, weights(1, 3, 4, 1))
    shift = op.SUB(weights(1, 3, 4, 1, seed=1), op.MUL(mean, scale))
    scale, shift = (op.RESHAPE(each, [-1, 12, 1, 1]) for each in (scale, shift))
    return op.TRANSPOSE(op.ADD(op.MUL(first, scale), shift), [0, 2, 3, 1])


def as_instance_norm(op, x):
    """As ONNX has it."""
    rank = x.rank
    first = op.TRANSPOSE(x, [0, rank - 1, *range(1, rank - 1)])
    _, centred, inverse = moments(op, op.RESHAPE(first, [x.shape[0], 3, 80]), [2])
    normed = op.RESHAPE(op.MUL(centred, inverse), first.shape)
    gamma, beta = (weights(12, *[1] * (rank - 2), seed=n) for n in (0, 1))
    return op.TRANSPOSE(op.ADD(op.MUL(normed, gamma), beta), [0, *range(2, rank), 1])


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        (folded, IMAGE),
        (as_instance_norm, (1, 4, 5, 12)),
        (as_instance_norm, (2, 20, 12)),
    ],
)
def test_no_transpose_is_left(body, shape):
    assert "TRANSPOSE" not in ops_of(assert_fires(with_fixed_sizes(build(body, shape)), None))
    assert_fires(build(body, (-1, *shape[1:])), PASS)


def test_channels_with_means_far_apart_keep_their_digits():
    x = weights(*IMAGE) + 30 * weights(12)
    assert_fires(build(folded, IMAGE), PASS, inputs=[x])


def test_other_moments_stay():
    assert_stays(build(lambda op, x: folded(op, x, axes=[3]), IMAGE), PASS, SILENT)
    assert_stays(build(lambda op, x: folded(op, x, order=[0, 3, 2, 1]), IMAGE), PASS, SILENT)

    def shown(op, x):
        _, centred, inverse = moments(
            op, op.RESHAPE(op.TRANSPOSE(x, [0, 3, 1, 2]), [2, 3, 80]), [2]
        )
        return centred, inverse

    assert_stays(build(shown, IMAGE), PASS, "output")
