"""Operators that move elements, and reductions."""

from circlepass.ir import DYNAMIC
from tests.support.random_graphs.arithmetic import step, unary
from tests.support.random_graphs.draft import motif, need


def _order(g, x):
    if x.rank == 4 and g.chance():
        return g.pick([0, 3, 1, 2], [0, 2, 3, 1])
    return g.random.sample(range(x.rank), x.rank)


def transpose(g, x):
    return g.TRANSPOSE(x, g.ints(_order(g, x)))


def reshape(g, x):
    shape, place = list(x.shape), g.random.randrange(x.rank)
    kind = g.pick("same", "merge", "halve", "shuffle", "rank")
    if kind == "merge" and place and DYNAMIC not in shape[place - 1 : place + 1]:
        shape[place - 1 : place + 1] = [shape[place - 1] * shape[place]]
    elif kind == "halve" and shape[place] % 2 == 0:
        shape[place : place + 1] = [2, shape[place] // 2]
    elif kind == "shuffle":
        g.random.shuffle(shape)
    elif kind == "rank":
        return g.with_rank(x, g.pick(1, 2, 3, 4))
    if DYNAMIC not in shape and g.chance(0.3):
        shape[g.random.randrange(len(shape))] = -1
    return g.reshape(x, shape)


def add_axis(g, x):
    axis = g.random.randint(-x.rank - 1, x.rank)
    return g.EXPAND_DIMS(x, axis) if g.chance() else g.PACK(x, values_count=1, axis=axis)


def drop_axis(g, x):
    need(1 in x.shape and x.rank > 1)
    axis = g.pick(*(place for place, size in enumerate(x.shape) if size == 1))
    if g.chance():
        return g.SQUEEZE(x, squeeze_dims=(g.axis(x, axis),))
    if g.chance():
        return g.node("UNPACK", [x], {"num": 1, "axis": g.axis(x, axis)}).output
    masks = {"end_mask": 2**x.rank - 1 - 2**axis, "shrink_axis_mask": 2**axis}
    return g.STRIDED_SLICE(x, [0] * x.rank, [1] * x.rank, [1] * x.rank, **masks)


def cut(g, x):
    begin = [g.pick(0, 0, 0, 0, int(size > 2)) for size in x.shape]
    if g.chance():
        sizes = [-1 if n < 0 else g.pick(-1, n - b) for n, b in zip(x.shape, begin, strict=True)]
        return g.SLICE(x, begin, sizes)
    end = [g.pick(n, n, n, 99, -1 if n > 2 else n) if n > 0 else 99 for n in x.shape]
    strides, mask = [g.pick(1, 1, 1, 1, 1, 2) for _ in end], g.random.getrandbits(x.rank)
    return g.STRIDED_SLICE(x, begin, end, strides, end_mask=g.pick(0, mask))


def split(g, x):
    axis = g.axis(x)
    size = x.shape[axis]
    need(size > 0)
    sizes = g.pick([size], [size // 2, size - size // 2], [1, -1]) if size > 1 else [size]
    options = {"num_splits": len(sizes)}
    if len(set(sizes)) == 1 and g.chance():
        parts = g.node("SPLIT", [g.ints(axis), x], options).outputs
    else:
        parts = g.node("SPLIT_V", [x, sizes, g.ints(axis)], options).outputs
        g.disguise(parts[0], "SplitV", num_split=len(sizes))
    return g.CONCATENATION(*parts[:: g.pick(1, -1)], axis=axis) if g.chance() else g.pick(*parts)


def pad(g, x):
    margins = g.ints([[g.pick(0, 0, 1), g.pick(0, 0, 1)] for _ in x.shape], wide=0.3)
    return g.PAD(x, margins)


def gather(g, x):
    axis = g.axis(x)
    need(x.shape[axis] > 0)
    every = list(range(x.shape[axis]))
    return g.GATHER(x, g.ints(g.pick(every, every[::-1], every[-1], [0]), wide=0.3), axis=axis)


def repeat(g, x):
    need(x.static_shape)
    if g.chance():
        return g.TILE(x, [g.pick(1, 1, 2) for _ in x.shape])
    wide = g.BROADCAST_TO(x, [g.pick(1, 2) if size == 1 else size for size in x.shape])
    return g.disguise(wide, "BroadcastTo")


MOVES = (*[transpose, reshape] * 3, add_axis, drop_axis, cut, split, pad, gather, repeat)


@motif(6)
def moves(g, x):
    for _ in range(g.pick(1, 2, 3)):
        need(x.shape and x.rank < 5)
        x = g.pick(*MOVES)(g, x)
    return x


@motif(2)
def reductions(g, x):
    x = transpose(g, x) if x.shape and g.chance(0.4) else x
    for _ in range(g.pick(1, 2)):
        need(x.shape)
        kind = g.pick("MEAN", "MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
        axes = [g.axis(x) for _ in range(g.pick(1, 1, 2))]
        x = g.call(kind, x, g.ints(axes), keep_dims=g.chance())
    return x


def _concatenated(g, x):
    return g.CONCATENATION(x, g.TANH(x), axis=g.axis(x))


@motif(3)
def in_another_layout(g, x):
    need(x.shape)
    x = g.with_rank(x, 4) if g.chance() else x
    order = _order(g, x)
    y = g.TRANSPOSE(x, g.ints(order))
    for _ in range(g.pick(1, 2, 3)):
        residual = y
        y = g.pick(step, step, unary, unary, pad, split, cut, reductions, _concatenated)(g, y)
        need(y.shape)
        y = g.ADD(y, residual) if y.shape == residual.shape and g.chance(0.2) else y
    need(y.rank == x.rank)
    return g.TRANSPOSE(y, g.ints([order.index(axis) for axis in range(x.rank)]))


@motif()
def two_transposes_meet(g, x):
    orders = [_order(g, x)] * 2 if g.chance(0.7) else [_order(g, x), _order(g, x)]
    first, second = g.TRANSPOSE(x, orders[0]), g.TRANSPOSE(g.TANH(x), orders[1])
    need(first.shape == second.shape)
    second = reductions(g, second) if g.chance(0.3) else second
    return transpose(g, g.call(g.pick("ADD", "MUL", "SUB", "MAXIMUM"), first, second))


@motif()
def broadcast_operand(g, x):
    need(x.static_shape)
    narrow = g.MEAN(x, [g.axis(x)], keep_dims=True)
    wide = g.BROADCAST_TO(narrow, x.shape)
    return g.call(g.pick("ADD", "SUB", "MUL"), wide, g.pick(x, narrow, g.operand(x)))


@motif()
def in_another_shape(g, x):
    need(x.shape)
    y = g.pick(step, unary)(g, reshape(g, x))
    need(y.size == x.size and y.shape.count(DYNAMIC) == x.shape.count(DYNAMIC) < 2)
    return g.reshape(y, x.shape)
