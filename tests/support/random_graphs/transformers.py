"""Norms, rotary embeddings and attention, in several exporters' spellings."""

import numpy as np

from circlepass.ir import DType
from tests.support.random_graphs.draft import motif, need
from tests.support.random_graphs.layers import dense


def _axes(g, x):
    axes = [-1] if g.chance(0.6) else [1, 2] if x.rank == 4 else [g.random.randrange(x.rank)]
    need(all(x.shape[axis] > 1 for axis in axes))
    return g.ints([g.axis(x, axis) for axis in axes])


def _square(g, x):
    return g.pick(g.SQUARE(x), g.MUL(x, x), g.POW(x, g.number(2)))


def _divided(g, x, power):
    with g.unspoilt():
        power = g.ADD(power, g.number(g.pick(1e-2, 1e-3)))
    return g.DIV(x, g.SQRT(power)) if g.chance(0.4) else g.MUL(x, g.RSQRT(power))


@motif(3)
def layer_norm(g, x):
    need(x.shape)
    axes = _axes(g, x)
    mean = g.MEAN(x, axes, keep_dims=True)
    centred = g.SUB(x, mean)
    squares = g.SQUARED_DIFFERENCE(x, mean) if g.chance() else _square(g, centred)
    variance = g.MEAN(squares, axes if g.chance(0.9) else _axes(g, x), keep_dims=True)
    if g.chance(0.2):
        variance = g.RELU(g.SUB(variance, g.SQUARE(g.MEAN(centred, axes, keep_dims=True))))
    if g.chance(0.4):
        scale = _divided(g, g.operand(x), variance)
        return g.ADD(g.MUL(x, scale), g.SUB(g.operand(x), g.MUL(mean, scale)))
    y = _divided(g, centred, variance)
    y = g.MUL(y, g.operand(y)) if g.chance(0.8) else y
    return g.ADD(y, g.operand(y)) if g.chance(0.8) else y


@motif()
def instance_norm(g, x):
    x = g.with_rank(x, 4)
    need(min(x.shape[1:3]) > 0 and x.shape[1] * x.shape[2] > 1)
    axes = g.ints(g.pick([1, 2], [1, 2], [-2, 1], [1, 2, 3]))
    mean = g.MEAN(x, axes, keep_dims=True)
    variance = g.MEAN(g.SQUARED_DIFFERENCE(x, mean), axes, keep_dims=True)
    scale = _divided(g, g.operand(x), variance)
    return g.ADD(g.MUL(x, scale), g.SUB(g.operand(x), g.MUL(mean, scale)))


@motif()
def twin_layers_gelu(g, x):
    """The converter has folded √½ into a copy of the layer, and 0.5 into the next one."""
    need(x.shape[-1] > 0)
    matrix, bias = g.rng.standard_normal((4, x.shape[-1])), g.rng.standard_normal(4)
    plain, scaled = (
        g.FULLY_CONNECTED(x, g.stored(matrix * k), g.stored(bias * k), keep_num_dims=True)
        for k in (1, g.pick(0.5**0.5, 0.5**0.5, 0.7))
    )
    return dense(g, g.MUL(plain, g.ADD(g.call("CUSTOM:Erf", scaled), g.number(1))))


@motif(2)
def rms_norm(g, x):
    need(x.shape)
    y = _divided(g, x, g.MEAN(_square(g, x), _axes(g, x), keep_dims=True))
    return g.MUL(y, g.operand(y)) if g.chance(0.8) else y


@motif()
def rotary(g, x):
    x = g.static(x, 4)
    x = g.reshape(x, [1, -1, 1, x.shape[3]]) if g.chance(0.4) else x
    *leading, width = x.shape
    need(width % 2 == 0)
    size = [*leading, width // 2]
    if g.chance():
        low, high = (g.SLICE(x, [0, 0, 0, first], size) for first in (0, width // 2))
    else:
        low = g.STRIDED_SLICE(x, [0] * 4, size, [1] * 4)
        high = g.STRIDED_SLICE(x, [0, 0, 0, width // 2], x.shape, [1] * 4)
    low, high = (low, high) if g.chance(0.85) else (high, low)
    turned = g.CONCATENATION(g.pick(g.NEG(high), g.MUL(high, g.number(-1))), low, axis=g.axis(x, 3))
    table = (1, 1, g.pick(1, leading[2]), width)
    return g.ADD(g.MUL(x, g.floats(*table)), g.MUL(turned, g.floats(*table)))


def _masked(g, scores):
    """Now and then a whole row is masked."""
    kind = g.pick("none", "constant", "additive", "additive", "select", "select", "compared")
    keys = scores.shape[-1]
    need(keys > 0 and scores.shape[-2] > 0)
    if kind == "constant":
        return g.ADD(scores, np.triu(np.full(scores.shape[-2:], -1e4), 1))
    if kind == "additive":
        kept = g.CAST(g.input([1] * (scores.rank - 1) + [keys], DType.INT32), like=g.typed())
        return g.ADD(scores, g.MUL(g.SUB(1, kept), g.pick(-1e9, -3.4e38)))
    if kind == "compared":
        kept = g.CAST(g.input([1, keys], DType.INT32), like=g.typed())
        return g.SELECT_V2(g.EQUAL(kept, 0), -1e9, scores)
    if kind == "select":
        kept = g.pick(np.tri(*scores.shape[-2:], g.pick(0, -1), dtype=bool), None)
        kept = g.input([g.pick(1, scores.shape[-2]), keys], DType.BOOL) if kept is None else kept
        branches = [scores, g.pick(-1e9, -3.4e38)]
        return g.SELECT_V2(kept, *(branches if g.chance(0.7) else branches[::-1]))
    return scores


def _softmax(g, scores):
    with g.unspoilt():
        scores = g.call(g.pick("MUL", "DIV"), scores, g.number(g.pick(0.5, 1.7)))
        scores = _masked(g, scores)
        scores = g.ADD(scores, g.number(1e-9)) if g.chance(0.3) else scores
    return g.SOFTMAX(scores, beta=1.0)


def _product(g, left, right, adj_y):
    """In one BATCH_MATMUL, or unrolled head by head."""
    if left.static_shape and left.shape[0] * left.shape[1] in (2, 3, 4) and g.chance(0.4):
        right = right if adj_y else g.TRANSPOSE(right, [0, 1, 3, 2])
        count = left.shape[0] * left.shape[1]
        stacks = [
            g.node("SPLIT", [0, g.with_rank(each, 3)], {"num_splits": count}).outputs
            for each in (left, right)
        ]
        heads = [
            g.FULLY_CONNECTED(g.with_rank(a, 2), g.with_rank(b, 2), None)
            for a, b in zip(*stacks, strict=True)
        ]
        packed = g.PACK(*heads, values_count=count, axis=0)
        return g.reshape(packed, [*left.shape[:3], right.shape[2]])
    if adj_y and g.chance():
        right, adj_y = g.TRANSPOSE(right, [0, 1, 3, 2]), False
    return g.BATCH_MATMUL(left, right, adj_y=adj_y)


def _repeated_heads(g, x):
    batch, heads, *rest = x.shape
    wide = g.BROADCAST_TO(g.reshape(x, [batch, heads, 1, *rest]), [batch, heads, 2, *rest])
    return g.reshape(wide, [batch, 2 * heads, *rest])


@motif(3)
def attention(g, x):
    x, heads, depth = g.TANH(g.with_rank(x, 3)), g.pick(1, 2), g.pick(2, 3)
    layers = [dense(g, x, heads * depth, keep_num_dims=True) for _ in "qkv"]
    q, k, v = (
        g.TRANSPOSE(g.reshape(y, [*x.shape[:2], heads, depth]), [0, 2, 1, 3]) for y in layers
    )
    if x.static_shape and g.chance(0.25):
        q, k, v = g.CONCATENATION(q, g.NEG(q), axis=1), _repeated_heads(g, k), _repeated_heads(g, v)
        heads *= 2
    mixed = _product(g, _softmax(g, _product(g, q, k, adj_y=True)), v, adj_y=False)
    return g.reshape(g.TRANSPOSE(mixed, [0, 2, 1, 3]), [*x.shape[:2], heads * depth])


@motif()
def masked_softmax(g, x):
    need(x.rank >= 2)
    return _softmax(g, x)


@motif()
def matrix_product(g, x):
    need(x.rank >= 2 and min(x.shape[-2:]) > 0)
    order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    left, right = (g.pick(y, g.TRANSPOSE(y, order)) for y in (x, g.TANH(x)))
    adj_x, adj_y = g.chance(), g.chance()
    y = g.BATCH_MATMUL(left, right, adj_x=adj_x, adj_y=adj_y)
    if x.rank == 2:
        return g.disguise(y, "MatMul", transpose_a=adj_x, transpose_b=adj_y)
    return g.disguise(y, "BatchMatMulV2", adj_x=adj_x, adj_y=adj_y)
