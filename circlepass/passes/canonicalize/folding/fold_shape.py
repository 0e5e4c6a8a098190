"""Folds shape arithmetic as far as it is known: all of it for fixed shapes, else parts."""

from __future__ import annotations

import numpy as np

from circlepass.analysis.sizes import SHAPE_ARITHMETIC, Sizes, is_small_integer
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import Node, Value
from circlepass.ops import MEASURES
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage


class _ShapeRule(Rule):
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED


class KnownSizes(_ShapeRule):
    """SHAPE, or a part of one, in which no dimension is dynamic."""

    roots = SHAPE_ARITHMETIC

    def rewrite(self, op: Patch, node: Node) -> None:
        if not is_small_integer(node.output):
            return
        sizes = op.context.remembered(Sizes)
        is_derived = any(value.made_by(*SHAPE_ARITHMETIC) for value in node.inputs)
        if node.op not in MEASURES and not (is_derived and sizes.is_measured):
            return
        op.stop_at(*node.inputs)
        op.keep(*node.outputs)
        for value in node.outputs:
            numbers = sizes.known(value) if sizes.is_trusted(value) else None
            if numbers and (value.users or value.is_visible):
                op.replace(value, op.constant(np.reshape(numbers, value.dims), value.dtype))


class ConstantTarget(_ShapeRule):
    """RESHAPE works out one dimension by itself, so a target with one unknown can be constant."""

    roots = ("RESHAPE",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if node.input(1).producer is None:
            return None
        target = op.context.remembered(Sizes).target(node)
        if not can_reshape_to(target):
            return None
        op.stop_at(node.inputs[1])
        result = op.clone(node, [node.inputs[0], target], like=node.output, new_shape=target)
        result.shape = node.output.shape  # The next run of inference may know more.
        return result


class EarliestShape(_ShapeRule):
    """SHAPE reads the first value that has the shape, so it is no extra user inside a chain."""

    roots = ("SHAPE",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        value = node.inputs[0]
        earliest = op.context.remembered(Sizes).earliest(value)
        if earliest is value or earliest.is_variable:
            return None
        op.stop_at(value)
        return op.clone(node, [earliest], like=node.output)


PASSES = [
    Pass(
        "fold_shape",
        "Turn SHAPE into a constant, or as much of the arithmetic on it as is known.",
        *(KnownSizes, ConstantTarget, EarliestShape),
    ),
]
