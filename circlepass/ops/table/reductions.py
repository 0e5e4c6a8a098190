"""Operators that combine the elements along some axes."""

import math
from typing import Any

import numpy as np

from circlepass.ir import DYNAMIC, Array, DType, Node, Shape
from circlepass.ops.entry import Operator, chosen_type, entry, worked_axes
from circlepass.ops.evaluation import expect, expect_no_overflow, finished, is_integer
from circlepass.ops.indexing_map import Axes
from circlepass.ops.partial import Partial, Tracer, sizes_in
from circlepass.ops.shapes import dims, normal_axis, product, unknown
from circlepass.ops.table.conversions import SameShape


class Reducing(Operator):
    axes = Axes(input=1)
    copies_sizes = True

    def shape(self, node: Node) -> Shape:
        shape, listed, keep = dims(node.inputs[0]), node.inputs[1].ints, node.option("keep_dims")
        if listed is None:
            return unknown(len(shape) if keep else None)
        axes = {normal_axis(axis, len(shape)) for axis in listed} if shape else set()
        return tuple(1 if a in axes else n for a, n in enumerate(shape) if keep or a not in axes)


def reduced_count(node: Node) -> int:
    """How many elements a reduction or a CUMSUM takes together. It is DYNAMIC unless fixed."""
    axes = worked_axes(node)
    return DYNAMIC if axes is None else product(dims(node.inputs[0])[axis] for axis in axes)


@entry("MEAN", "3@2.4 int16; 2@1.14 int8; 1@1.6", reducer=np.mean, rounds_by_place=True)
@entry("SUM", "2@1.15 int8; 1@1.10", reducer=np.sum, rounds_by_place=True)
@entry("REDUCE_MAX", "3@2.5 int16; 2@1.14 int8; 1@1.11", reducer=np.max)
@entry("REDUCE_MIN", "3@2.5 int16; 2@1.14 int8; 1@1.11", reducer=np.min)
@entry("REDUCE_ALL", "1@2.6", reducer=np.all)
@entry("REDUCE_ANY", "1@1.11", reducer=np.any)
class Reduction(Reducing):
    options = "Reducer"
    reducer: Any = None

    def evaluate(self, node: Node, x: Array, axes: Array) -> Any:
        expect(x.size)
        along = {
            "axis": tuple({axis % x.ndim for axis in axes.reshape(-1).tolist()} if x.ndim else ()),
            "keepdims": bool(node.option("keep_dims")),
        }
        if self.reducer in (np.all, np.any):
            return self.reducer(x, **along)
        result = self.reducer(x.astype(np.float64), **along)
        if is_integer(x):
            expect(node.op != "MEAN")
            expect_no_overflow(result, x)
            result = self.reducer(x, **along)
        return finished(node, result.astype(x.dtype))


@entry("REDUCE_PROD", "2@2.6 int8|int16; 1@1.11", reducer=np.prod, rounds_by_place=True)
class ReduceProduct(Reduction):
    def trace(self, tracer: Tracer, node: Node) -> Partial | None:
        sizes = tracer.elements(node.inputs[0]) if node.inputs[0].rank in (0, 1) else None
        if sizes is None or None in sizes or not tracer.known(node.inputs[1]):
            return None
        return (math.prod(size or 0 for size in sizes),)


@entry("ARG_MAX ARG_MIN", "3@2.9 bool; 2@1.14 int8; 1@1.9", type_option="output_type")
class ArgExtreme(Reducing):
    result_type = DType.INT64

    def evaluate(self, node: Node, x: Array, axis: Array) -> Any:
        expect(not np.isnan(x).any())
        places = x.argmax(axis.item()) if node.op == "ARG_MAX" else x.argmin(axis.item())
        return places.astype(node.output.dtype.numpy)


@entry("CUMSUM", "1@2.4", axes=Axes(input=1))
class CumulativeSum(SameShape):
    def evaluate(self, node: Node, x: Array, axis: Array) -> Array:
        if is_integer(x):
            expect_no_overflow(np.abs(x.astype(np.float64)).sum(axis.item()), x)
        order = slice(None, None, -1 if node.option("reverse") else 1)
        sums = np.cumsum(np.moveaxis(x, axis.item(), 0)[order], 0, x.dtype)
        if node.option("exclusive"):
            sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
        return finished(node, np.moveaxis(sums[order], 0, axis.item()))


class AlongLastAxis(SameShape):
    axes = Axes(fixed=(-1,))


AlongLastAxis("L2_NORMALIZATION", "2@1.14 int8; 1@1.5", options="L2Norm", keeps_layout=True)
AlongLastAxis("LOCAL_RESPONSE_NORMALIZATION", "1@1.5", keeps_layout=True)


@entry("LOG_SOFTMAX", "2@1.14 int8; 1@1.14")
class LogSoftmax(AlongLastAxis):
    def evaluate(self, node: Node, x: Array) -> Array:
        expect(not is_integer(x))
        shifted = x.astype(np.float64) - x.max(-1, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
        return finished(node, logs.astype(x.dtype))


@entry("SOFTMAX", "4@2.23 float16; 3@2.3 int16; 2@1.14 int8; 1@1.5")
class Softmax(AlongLastAxis):
    def evaluate(self, node: Node, x: Array) -> Array:
        expect(not is_integer(x))
        powers = np.exp((x.astype(np.float64) - x.max(-1, keepdims=True)) * node.option("beta"))
        return finished(node, (powers / powers.sum(-1, keepdims=True)).astype(x.dtype))


@entry("TOPK_V2", "3@2.13 int16|1:int16; 2@1.14 int8; 1@1.7", axes=Axes(fixed=(-1,)))
class TopK(Operator):
    keeps_layout = True

    def dtype(self, node: Node) -> list[DType]:
        return [node.inputs[0].dtype, chosen_type(node, "index_type", DType.INT32, result=1)]

    def shape(self, node: Node) -> list[Shape]:
        return [(*dims(node.inputs[0])[:-1], *sizes_in(node.inputs[1]))] * 2


@entry("SEGMENT_SUM", "1@2.2")
class SegmentSum(Operator):
    def shape(self, node: Node) -> Shape:
        segments = node.inputs[1].ints
        return (segments[-1] + 1 if segments else DYNAMIC, *dims(node.inputs[0])[1:])


@entry("UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM", "1@2.10")
@entry("UNSORTED_SEGMENT_MIN", "1@2.11")
class UnsortedSegments(Operator):
    def shape(self, node: Node) -> Shape:
        data, segments, count = node.inputs
        return (*sizes_in(count), *dims(data)[len(dims(segments)) :])
