"""Shape arithmetic, as far as it is known: all of it for fixed shapes, and parts otherwise."""

from __future__ import annotations

import numpy as np

from circlepass.analysis.sizes import SHAPE_ARITHMETIC, Sizes, is_small_integer
from circlepass.analysis.views import is_spellable
from circlepass.ir import Node, Value
from circlepass.passes.folding.fold_constants import can_be_constant
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage


class _ShapeRule(Rule):
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED


class KnownSizes(_ShapeRule):
    """SHAPE, or a part of one, in which no dimension is dynamic."""

    roots = SHAPE_ARITHMETIC | {"RANK"}

    def rewrite(self, op: Patch, node: Node) -> None:
        if not is_small_integer(node.output) or node.is_stateful:
            return
        if node.op not in ("RANK", "SHAPE") and not _may_read_a_shape(op, node):
            return
        sizes, rank = op.context.remembered(Sizes), node.inputs[0].rank
        op.stop_at(*node.inputs)
        for value in node.outputs:
            numbers = sizes.numbers(value)
            if node.op == "RANK" and rank is not None and sizes.is_trusted(value):
                numbers = (rank,)
            if numbers and (value.users or value.is_visible) and can_be_constant(op, value):
                op.keep(*node.outputs)
                op.replace(value, op.constant(np.reshape(numbers, value.shape or ()), value.dtype))


def _may_read_a_shape(op: Patch, node: Node) -> bool:
    memory = op.context.memory
    if KnownSizes not in memory:
        memory[KnownSizes] = any(each.op == "SHAPE" for each in op.context.graph.nodes)
    return memory[KnownSizes] and any(value.made_by(*SHAPE_ARITHMETIC) for value in node.inputs)


class ConstantTarget(_ShapeRule):
    """RESHAPE works out one dimension by itself, so a target with one unknown can be constant."""

    roots = ("RESHAPE",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if node.input(1).producer is None or node.is_stateful:
            return None
        target = op.context.remembered(Sizes).target(node)
        if not is_spellable(target):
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
        if earliest is value or earliest.is_variable or node.is_stateful:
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
