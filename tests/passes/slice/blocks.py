"""A transformer block, in the spellings that exporters give it."""

import numpy as np

from circlepass.analysis.work import products
from circlepass.formats import load
from tests.support import weights

NAME = "compute_only_what_is_read"
TOKENS, WIDTH, HEADS = 24, 32, 4
SHAPE = (1, TOKENS, WIDTH)


def shapes_of(data, op, place=None):
    nodes = [node for node in load(data).nodes() if node.op == op]
    return [(node.output if place is None else node.inputs[place]).shape for node in nodes]


def work(data):
    """The multiplications in all its layers."""
    return sum(map(products, load(data).nodes()))


def dense(op, x, units=WIDTH, seed=0, **options):
    depth = x.shape[-1]
    matrix = weights(units, depth, seed=seed) / np.float32(depth**0.5)
    options = {"keep_num_dims": True} | options
    return op.FULLY_CONNECTED(x, matrix, weights(units, seed=seed), **options)


def norm(op, x):
    centred = op.SUB(x, op.MEAN(x, [x.rank - 1], keep_dims=True))
    variance = op.MEAN(op.SQUARE(centred), [x.rank - 1], keep_dims=True)
    return op.MUL(centred, op.RSQRT(op.ADD(variance, 1e-5)))


def attention(op, x, mask=None, flattens=False):
    batch, tokens, width = x.shape

    def heads(seed):
        projected = dense(op, x, width, seed, keep_num_dims=not flattens)
        return op.TRANSPOSE(
            op.RESHAPE(projected, [batch, tokens, HEADS, width // HEADS]), [0, 2, 1, 3]
        )

    scores = op.BATCH_MATMUL(heads(1), heads(2), adj_y=True)
    scores = scores if mask is None else op.ADD(scores, mask)
    mixed = op.BATCH_MATMUL(op.SOFTMAX(scores, beta=1.0), heads(3))
    return dense(op, op.RESHAPE(op.TRANSPOSE(mixed, [0, 2, 1, 3]), x.shape), width, 4)


def block(op, x, mask=None, flattens=False):
    x = op.ADD(x, attention(op, norm(op, x), mask, flattens))
    hidden = op.GELU(dense(op, norm(op, x), 2 * WIDTH, 5, keep_num_dims=not flattens))
    y = dense(op, hidden, x.shape[-1], 6, keep_num_dims=not flattens)
    return op.ADD(x, op.RESHAPE(y, x.shape) if flattens else y)


def token(op, x, place=0, count=1):
    return op.SLICE(x, [0, place, 0], [x.shape[0], count, x.shape[2]])


def last(op, x, shrinks=True):
    masks = {"end_mask": 5, "shrink_axis_mask": 2} if shrinks else {"end_mask": 7}
    return op.STRIDED_SLICE(x, [0, -1, 0], [0, 0, 0], [1, 1, 1], **masks)
