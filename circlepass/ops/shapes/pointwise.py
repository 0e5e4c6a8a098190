"""Shape rules for elementwise operators and reductions."""

from __future__ import annotations

from functools import reduce

from circlepass.ir.dtypes import DYNAMIC, DType, Shape
from circlepass.ir.node import Node
from circlepass.ops.kinds import BINARY, COMPARISONS, REDUCTIONS, UNARY
from circlepass.ops.shapes.inference import (
    broadcast,
    chosen_type,
    dims,
    normal_axis,
    shape_rule,
    unknown,
)

_index_type = chosen_type("idx_out_type", DType.INT32, result=1)


def _real_type(node: Node) -> DType:
    return DType.FLOAT64 if node.inputs[0].dtype is DType.COMPLEX128 else DType.FLOAT32


@shape_rule(*UNARY, "CUMSUM", "FAKE_QUANT", "L2_NORMALIZATION", "LOCAL_RESPONSE_NORMALIZATION")
@shape_rule("DENSIFY", "DYNAMIC_UPDATE_SLICE", "LOG_SOFTMAX", "REVERSE_V2", "SOFTMAX", "ZEROS_LIKE")
@shape_rule("INSTANCE_NORM", "RMS_NORM", "ROPE", "QUANTIZE", "REVERSE_SEQUENCE")
@shape_rule("DEQUANTIZE", dtype=lambda _: DType.FLOAT32)
@shape_rule("CAST", dtype=chosen_type("out_data_type", DType.FLOAT32))
@shape_rule("BUCKETIZE", dtype=lambda _: DType.INT32)
@shape_rule("COMPLEX_ABS", "IMAG", "REAL", dtype=_real_type)
@shape_rule("MATRIX_SET_DIAG")
def _same(node: Node) -> Shape:
    return dims(node.inputs[0])


@shape_rule(*BINARY, "BITWISE_XOR", "PRELU", "RIGHT_SHIFT", "CUSTOM:AddV2")
@shape_rule(*COMPARISONS, dtype=lambda _: DType.BOOL)
def _binary(node: Node) -> Shape:
    first, second = node.inputs
    return broadcast(dims(first), dims(second))


@shape_rule("ADD_N", "SELECT_V2")
def _many(node: Node) -> Shape:
    return reduce(broadcast, map(dims, node.inputs), ())


@shape_rule("SELECT")
def _select(node: Node) -> Shape:
    _, first, second = node.inputs
    return broadcast(dims(first), dims(second))


@shape_rule(*REDUCTIONS)
@shape_rule("ARG_MAX", "ARG_MIN", dtype=chosen_type("output_type", DType.INT64))
def _reduction(node: Node) -> Shape:
    shape, listed, keep = dims(node.inputs[0]), node.inputs[1].ints, node.option("keep_dims")
    if listed is None:
        return unknown(len(shape) if keep else None)
    axes = {normal_axis(axis, len(shape)) for axis in listed} if shape else set()
    return tuple(1 if a in axes else n for a, n in enumerate(shape) if keep or a not in axes)


@shape_rule("SHAPE", dtype=chosen_type("out_type", DType.INT32))
def _shape(node: Node) -> Shape:
    rank = node.inputs[0].rank
    return (DYNAMIC if rank is None else rank,)


@shape_rule("BROADCAST_ARGS")
def _broadcast_args(node: Node) -> Shape:
    (first,), (second,) = map(dims, node.inputs)
    return (DYNAMIC if DYNAMIC in (first, second) else max(first, second),)


@shape_rule("RANK", dtype=lambda _: DType.INT32)
def _rank(_: Node) -> Shape:
    return ()


@shape_rule("WHERE", dtype=lambda _: DType.INT64)
def _where(node: Node) -> Shape:
    return DYNAMIC, len(dims(node.inputs[0]))


@shape_rule("UNIQUE", dtype=lambda node: [node.inputs[0].dtype, _index_type(node)])
def _unique(node: Node) -> list[Shape]:
    return [(DYNAMIC,), dims(node.inputs[0])]
