"""Quantized and integer regions, shape arithmetic, control flow and custom operators."""

import numpy as np

from circlepass.ir import DType, Graph, Quantization, Value
from tests.support.random_graphs.arithmetic import CLAMP_OPS
from tests.support.random_graphs.draft import motif, need
from tests.support.random_graphs.layers import UNIT_STRIDES, pool
from tests.support.random_graphs.movement import MOVES


def _codes(g, dtype):
    scale = g.pick(0.03, 0.07) / (200 if dtype is DType.INT16 else 1)
    zero_point = {DType.INT8: g.pick(0, -9), DType.UINT8: 128, DType.INT16: 0}[dtype]
    return g.typed(dtype, Quantization.of(scale, zero_point))


def _quantized_layer(g, x, like):
    x, scale = g.with_rank(x, 4), 0.01
    shape = g.pick((4, x.shape[3]), (4, 1, 2, x.shape[3]))
    kernel = g.constant(g.rng.integers(-99, 99, shape), DType.INT8, Quantization.of(scale))
    bias = g.constant(g.rng.integers(-999, 999, 4), DType.INT32)
    bias.quantization = Quantization.of(scale * x.quantization.scale)
    if len(shape) == 2:
        y = g.FULLY_CONNECTED(x, kernel, bias, like=like, keep_num_dims=g.chance())
    else:
        y = g.CONV_2D(x, kernel, bias, like=like, **UNIT_STRIDES)
        y = pool(g, y, like=like, **UNIT_STRIDES) if g.chance(0.3) else y
    return g.call(g.pick(*CLAMP_OPS), y, like=like) if g.chance() else y


def _quantized_step(g, x):
    like = g.pick(g.typed(x.dtype, x.quantization), _codes(g, x.dtype))
    kind = g.pick("move", "move", "move", "clamp", "clamp", "ADD", "MUL", "QUANTIZE", "MEAN")
    if x.dtype is DType.INT8 and g.chance(0.3):
        return _quantized_layer(g, x, like)
    if kind == "move":
        need(x.shape and x.rank < 5)
        return g.pick(*MOVES)(g, x)
    if kind == "clamp":
        return g.call(g.pick(*CLAMP_OPS[:2]), x, like=like)
    if kind == "QUANTIZE":
        return g.QUANTIZE(x, like=like)
    if kind == "MEAN":
        need(x.rank > 1)
        return g.MEAN(x, [g.axis(x)], keep_dims=g.chance(), like=like)
    codes = g.pick(np.zeros(()), np.ones(1), g.rng.integers(0, 60, g.operand(x).shape))
    constant = g.constant(codes, x.dtype, _codes(g, x.dtype).quantization)
    return g.call(
        kind, x, constant, like=like, **{"pot_scale_int16": False} if kind == "ADD" else {}
    )


@motif(4)
def quantized(g, x):
    like = _codes(g, g.pick(DType.INT8, DType.INT8, DType.UINT8, DType.INT16))
    y = g.QUANTIZE(x, like=like) if g.chance() else g.input(x.shape, like.dtype, like.quantization)
    is_input = y.producer is None
    for _ in range(g.pick(0, 1, 2, 3, 4)):
        y = _quantized_step(g, y)
    if is_input and y.producer and g.chance():
        g.outputs.append(y)
        return x
    return g.DEQUANTIZE(y)


@motif(2)
def integers(g, x):
    dtype = g.pick(DType.INT32, DType.INT32, DType.INT64)
    y = g.input(x.shape, dtype) if g.chance(0.7) else g.constant(g.rng.integers(-9, 9, 4), dtype)
    for _ in range(g.pick(1, 2, 3, 4)):
        kind = g.pick("ADD", "SUB", "MUL", "MUL", "DIV", "FLOOR_DIV", "FLOOR_MOD", "CAST", "move")
        if kind == "move":
            need(y.shape and y.rank < 5)
            y = g.pick(*MOVES)(g, y)
        elif kind == "CAST":
            to = g.pick(DType.INT32, DType.INT64)
            y = g.CAST(y, like=g.typed(to), in_data_type=y.dtype, out_data_type=to)
        elif kind in ("ADD", "SUB", "MUL") or y.dtype is DType.INT32:
            y = g.call(kind, y, g.pick(1, 3, -2, 7, 0 if kind in ("ADD", "SUB") else 1))
    if y.producer and g.chance(0.3):
        g.outputs.append(y)
    return g.ADD(x, g.TANH(g.CAST(y, like=g.typed())))


@motif(2)
def computed_shape(g, x):
    need(x.rank >= 2 and x.shape[-1] > 0)
    shape = g.SHAPE(x, out_type=DType.INT32)
    sizes = [g.STRIDED_SLICE(shape, [n], [n + 1], [1], shrink_axis_mask=1) for n in range(x.rank)]
    merged = g.PACK(g.MUL(sizes[0], sizes[1]), *sizes[2:], values_count=x.rank - 1)
    rows = g.RESHAPE(x, merged, like=Value(x.dtype, g.with_rank(x, x.rank - 1).shape))
    return g.RESHAPE(g.TANH(rows), shape, like=x)


@motif()
def select(g, x):
    shape = g.operand(x).shape
    condition = g.pick(np.zeros(shape, bool), np.ones(shape, bool), g.rng.random(shape) < 0.5)
    return g.SELECT_V2(condition, *g.random.sample([x, g.pick(g.NEG(x), g.operand(x))], 2))


def _branch(g, x):
    first, inner = len(g.nodes), Value(x.dtype, x.shape, "argument")
    constant = g.rng.uniform(0.5, 1.5, 1 if x.shape else ())
    result = g.call(g.pick("TANH", "RELU"), g.MUL(g.MUL(inner, constant), 0.5))
    g.nodes, nodes = g.nodes[:first], g.nodes[first:]
    return Graph([inner], [result], nodes)


@motif()
def conditional(g, x):
    need(x.static_shape)
    condition = g.pick(np.array([True]), np.array([False]), None)
    condition = g.input([1], DType.BOOL) if condition is None else condition
    return g.IF(condition, x, like=x, then_subgraph=_branch(g, x), else_subgraph=_branch(g, x))


@motif()
def loop(g, x):
    need(x.static_shape)
    count, body = Value(DType.INT32, (), "count"), _branch(g, x)
    following = g.ADD(count, 1)
    body = Graph([count, *body.inputs], [following, *body.outputs], [*body.nodes, g.nodes.pop()])
    count = Value(DType.INT32, (), "count")
    goes_on = g.LESS(count, g.pick(0, 1, 3))
    condition = Graph([count, Value(x.dtype, x.shape, "argument")], [goes_on], [g.nodes.pop()])
    options = {"cond_subgraph": condition, "body_subgraph": body}
    return g.node("WHILE", [0, x], options, [count, x]).outputs[1]


@motif()
def custom_add(g, x):
    with g.unspoilt():
        y = g.ADD(x, g.pick(g.TANH(x), g.operand(x)))
    return g.disguise(y, "AddV2")
