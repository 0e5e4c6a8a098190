"""Operators that make a tensor from a shape, or a shape from a tensor."""

import math

import numpy as np

from circlepass.ir import DYNAMIC, Array, DType, Node, Shape
from circlepass.ops.entry import Operator, entry
from circlepass.ops.evaluation import expect, result_shape
from circlepass.ops.partial import Partial, Tracer, partial_ints, sizes_in
from circlepass.ops.shapes import dims


@entry("CUSTOM:BroadcastTo", shape_input=1)
class Shaped(Operator):
    """One of its inputs lists the result's shape."""

    shape_input = 0

    def shape(self, node: Node) -> Shape:
        return sizes_in(node.inputs[self.shape_input])


@entry("BROADCAST_TO", "4@2.23 float8; 3@2.5 int8|int16; 2@2.5", shape_input=1, is_movement=True)
@entry("FILL", "5@2.23 float8; 4@2.12 float16; 3@2.5 int8|int16; 2@2.3 bool|string; 1@1.13", data=1)
class Broadcast(Shaped):
    def evaluate(self, node: Node, *operands: Array) -> Array:
        return np.broadcast_to(operands[self.data], result_shape(node))


@entry("MULTINOMIAL", "1@2.8", shape=None)
@entry("RANDOM_STANDARD_NORMAL RANDOM_UNIFORM", "1@2.8", result_type=DType.FLOAT32)
class Random(Shaped):
    options = "Random"
    is_stateful = True


@entry("RANGE", "2@2.14 int64; 1@1.13")
class Range(Operator):
    def shape(self, node: Node) -> Shape:
        if node.inputs[0].dtype is DType.FLOAT32:
            return (_float_range(*(value.scalar for value in node.inputs)),)
        (start,), (limit,), (step,) = (partial_ints(value) or (None,) for value in node.inputs)
        if start is None or limit is None or step is None:
            return (DYNAMIC,)
        return (max(0, -((start - limit) // step)),)

    def evaluate(self, node: Node, start: Array, limit: Array, step: Array) -> Array:
        expect(step and (start <= limit if step > 0 else start >= limit))
        steps = np.full(node.output.size or 0, step.item(), start.dtype)
        steps[:1] = start
        return np.cumsum(steps, dtype=start.dtype)  # The runtime rounds at each step.


def _float_range(start: float | None, limit: float | None, step: float | None) -> int:
    """The length of a float RANGE, rounded as the kernel does it."""
    if start is None or limit is None or step is None:
        return DYNAMIC
    with np.errstate(all="ignore"):
        steps = (np.float32(limit) - np.float32(start)) / np.float32(step)
    return math.ceil(steps) if 0 <= steps < 2**31 else DYNAMIC


class Measure(Operator):
    """It reads a tensor's shape, and not its elements."""


Measure("CUSTOM:FlexOnesLike CUSTOM:FlexRank CUSTOM:FlexShape CUSTOM:FlexSize CUSTOM:FlexZerosLike")


@entry("SHAPE", "1@1.10", type_option="out_type", result_type=DType.INT32)
class ShapeOf(Measure):
    def shape(self, node: Node) -> Shape:
        rank = node.inputs[0].rank
        return (DYNAMIC if rank is None else rank,)

    def trace(self, tracer: Tracer, node: Node) -> Partial | None:
        shape = tracer.shape(node.inputs[0])
        return None if shape is None else tuple(None if n == DYNAMIC else n for n in shape)


@entry("RANK", "1@1.14", result_type=DType.INT32)
class Rank(Measure):
    def shape(self, _: Node) -> Shape:
        return ()

    def trace(self, _: Tracer, node: Node) -> Partial:
        return (node.inputs[0].rank,)


@entry("ZEROS_LIKE", "1@1.12", copies_sizes=True)
class ZerosLike(Measure):
    def shape(self, node: Node) -> Shape:
        return dims(node.inputs[0])

    def evaluate(self, _: Node, x: Array) -> Array:
        return np.zeros_like(x)


@entry("BROADCAST_ARGS", "1@2.6")
class BroadcastShapes(Operator):
    def shape(self, node: Node) -> Shape:
        (first,), (second,) = map(dims, node.inputs)
        return (DYNAMIC if DYNAMIC in (first, second) else max(first, second),)
