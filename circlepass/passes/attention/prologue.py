"""The operators that prepare a mask, arranged so that they do not split XNNPACK's partition.

XNNPACK has no operator on integers or booleans. Those that read only the model's inputs can all
run before it starts, as the embedding look-up does.
"""

from __future__ import annotations

import math

import numpy as np

from circlepass.ir import DYNAMIC, DType, Graph, Model, Node, Value
from circlepass.ops import VIEWS
from circlepass.passes.attention.products import reshaped
from circlepass.rewrite import ModelRewrite, Numbers, Pass, Patch, Rule

_BEYOND_INTEGERS = 2.0**65


class IndexedInOrder(Rule):
    """A GATHER_ND or SCATTER_ND that takes every element in turn is a RESHAPE."""

    roots = ("GATHER_ND", "SCATTER_ND")
    numbers = Numbers.EXACT
    spends = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        gathers = node.op == "GATHER_ND"
        data, indices = node.inputs[:2][:: 1 if gathers else -1]
        op.stop_at(data, *node.inputs[2:])
        declared = op.context.declared_shape(data) or (DYNAMIC,)
        if gathers and declared != data.shape and DYNAMIC not in declared:
            if (indices.shape or ())[-1:] != (len(declared),):
                return None
            if op.context.target.refusal(node):  # It ran at no size, so none has to stay right.
                data = op.RESHAPE(data, declared)
            else:
                data = op.SLICE(data, [0] * len(declared), declared)  # Its part of a larger one.
        indexed, shape = (data if gathers else node.output).static_shape, node.output.static_shape
        if not indexed or shape is None or not data.size or data.size != node.output.size:
            return None
        if not indices.is_const or not indices.shape or data.quantization is not None:
            return None
        axes = indexed[: indices.shape[-1]]
        if not axes or indices.size != math.prod(axes) * len(axes):
            return None
        in_order = np.indices(axes).reshape(len(axes), -1).T
        if not np.array_equal(np.reshape(np.asarray(indices.const), in_order.shape), in_order):
            return None
        return op.RESHAPE(data, shape)


class ComparedAsIntegers(Rule):
    """`causal + float(keep) == 0` is `causal == 0 and keep == 0`, if no integer cancels it."""

    roots = ("EQUAL",)
    shares = True
    spends = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        total, zero = sorted(node.inputs, key=lambda each: each.is_const)
        add = total.made_by("ADD")
        if add is None or add.activation or zero.scalar != 0 or not total.sole_user:
            return None
        keep, causal = sorted(add.inputs, key=lambda each: each.is_const)
        view = keep.made_by(*VIEWS)
        cast = (view.inputs[0] if view else keep).made_by("CAST")
        if cast is None or cast.inputs[0].dtype not in (DType.INT32, DType.INT64):
            return None
        if total.dtype is not DType.FLOAT32 or not causal.is_const or keep.static_shape is None:
            return None
        numbers = np.asarray(causal.const)
        if not ((numbers == 0) | (np.abs(numbers) >= _BEYOND_INTEGERS)).all():
            return None
        op.stop_at(cast.output, keep)
        is_padding = op.EQUAL(reshaped(op, cast.inputs[0], keep.static_shape), 0)
        return op.LOGICAL_AND(is_padding, op.constant(numbers == 0))


class PrologueFirst(ModelRewrite):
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
        default=("litert",),
    ),
]
