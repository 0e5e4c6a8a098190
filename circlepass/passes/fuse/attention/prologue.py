"""The operators that prepare a mask, arranged so that they do not split XNNPACK's partition.

XNNPACK has no operator on integers or booleans. Those that read only the model's inputs can all
run before it starts, as the embedding look-up does.
"""

from __future__ import annotations

import math

import numpy as np

from circlepass.ir import DYNAMIC, DType, Graph, Model
from circlepass.match.expressions import anything
from circlepass.passes.common.views import reshaped
from circlepass.patterns import (
    Expr,
    Node,
    Patch,
    Pattern,
    Value,
    constant,
    ops,
    require,
    shared,
    viewed,
)
from circlepass.rewrite import ModelPass, Numbers, Pass, Stage

_BEYOND_INTEGERS = 2.0**65


class IndexedInOrder(Pattern):
    """A GATHER_ND or SCATTER_ND that takes every element in turn is a RESHAPE."""

    stage = Stage.SIMPLIFY
    numbers = Numbers.EXACT

    def pattern(self, data: Expr, indices: Expr) -> Expr:
        data, indices = data.where(lambda v: v.quantization is None), constant(indices)
        return ops.GATHER_ND(data, indices) | ops.SCATTER_ND(indices, data, anything)

    def replacement(self, op: Patch, data: Value, indices: Value) -> Value | None:
        node, declared = op.root, data.declared_shape or (DYNAMIC,)
        depth, gathers = (indices.shape or (0,))[-1], node.op == "GATHER_ND"
        if gathers and declared != data.shape and DYNAMIC not in declared:
            if depth != len(declared):
                return None
            if op.context.target.unsupported(node):  # It ran at no size, so none has to stay right.
                data = op.RESHAPE(data, declared)
            else:
                data = op.SLICE(data, [0] * len(declared), declared)  # Its part of a larger one.
        axes = (data if gathers else node.output).dims[:depth]
        if not axes or not data.size or data.size != node.output.size:
            return None
        if indices.size != math.prod(axes) * len(axes):
            return None
        in_order = np.indices(axes).reshape(len(axes), -1).T
        is_in_order = np.array_equal(np.asarray(indices.const).reshape(in_order.shape), in_order)
        require(is_in_order, "the indices do not take each element in turn", indices)
        return op.RESHAPE(data, node.output.shape)


class ComparedAsIntegers(Pattern):
    """`causal + float(keep) == 0` is `causal == 0 and keep == 0`, if no integer cancels it."""

    stage = Stage.SIMPLIFY

    def pattern(self, keep: Expr, causal: Expr) -> Expr:
        integers = keep.where(dtype="int32") | keep.where(dtype="int64")
        floats = viewed(ops.CAST(integers, ...)).where(lambda v: v.size, dtype="float32")
        return ops.EQUAL(ops.ADD(shared(floats), constant(causal)).named("add"), 0)

    def replacement(self, op: Patch, add: Node, keep: Value, causal: Value) -> Value:
        numbers, floats = np.asarray(causal.const), add.inputs[add.inputs[0] is causal]
        is_beyond = (numbers == 0) | (np.abs(numbers) >= _BEYOND_INTEGERS)
        require(is_beyond.all(), "an integer could cancel this mask", causal)
        is_padding = op.EQUAL(reshaped(op, keep, floats.shape), 0)
        return op.LOGICAL_AND(is_padding, op.constant(numbers == 0))


class PrologueFirst(ModelPass):
    """LiteRT's first partition is of the kind of the first operator, and takes in all of that
    kind that are ready. So it is enough to move one operator to the front."""

    def apply(self, model: Model) -> bool:
        return any([_start_with_prologue(graph) for graph in model.graphs])  # noqa: C419


def _start_with_prologue(graph: Graph) -> bool:
    starts = [user for value in graph.inputs for user in value.users if _is_prologue(user)]
    if not starts or (nodes := graph.nodes)[0] in starts:
        return False
    if not any(node.op == "SOFTMAX" for node in nodes):
        return False
    graph.run_first([min(starts, key=lambda node: node.position)])
    return True


def _is_prologue(node: Node) -> bool:
    if not node.is_pure or any(value.producer for value in node.inputs):
        return False
    computed = [*(value for value in node.inputs if value.is_input), node.output]
    return any(value.dtype in (DType.BOOL, DType.INT32, DType.INT64) for value in computed)


PASSES = [
    Pass(
        "simplify_attention_masks",
        "Drop indexing that moves nothing, and compare a padding mask while it is still integer.",
        *(IndexedInOrder, ComparedAsIntegers),
    ),
    Pass(
        "hoist_attention_masks",
        "Run integer and boolean operators first, so that the rest is one XNNPACK partition.",
        PrologueFirst,
    ),
]
