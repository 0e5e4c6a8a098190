"""Shape arithmetic, as far as it is known: all of it for fixed shapes, and parts otherwise."""

from __future__ import annotations

import numpy as np

from circlepass.graph import Node, Value
from circlepass.passes.folding.fold_constants import can_be_constant
from circlepass.passes.folding.sizes import TRACED, Sizes, is_small_integer
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage


class _ShapeRule(Rule):
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED


class KnownSizes(_ShapeRule):
    """SHAPE, or a part of one, in which no dimension is dynamic."""

    roots = TRACED | {"RANK"}

    def rewrite(self, op: Patch, node: Node) -> None:
        if not is_small_integer(node.output) or node.is_stateful:
            return
        if node.op not in ("RANK", "SHAPE") and not _may_read_a_shape(op, node):
            return
        sizes = Sizes.of(op.scene)
        op.stop_at(*node.inputs)
        for value in node.outputs:
            if node.op == "RANK":
                dims = sizes[node.inputs[0]].dims
                elements = None if dims is None else np.array(len(dims), object)
            else:
                elements = sizes[value].elements
            is_known = elements is not None and all(isinstance(n, int) for n in elements.flat)
            if is_known and (value.users or value.is_visible) and can_be_constant(op, value):
                op.keep(*node.outputs)
                op.replace(value, op.constant(np.asarray(elements), value.dtype))


def _may_read_a_shape(op: Patch, node: Node) -> bool:
    memory = op.scene.memory
    if KnownSizes not in memory:
        memory[KnownSizes] = any(each.op == "SHAPE" for each in op.scene.graph.nodes)
    return memory[KnownSizes] and any(value.made_by(*TRACED) for value in node.inputs)


class ConstantTarget(_ShapeRule):
    """RESHAPE works out one dimension by itself, so a target with one unknown can be constant."""

    roots = ("RESHAPE",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        if node.input(1).producer is None or node.is_stateful:
            return None
        dims = Sizes.of(op.scene).reshaped(node)
        target = tuple(size if isinstance(size, int) else -1 for size in dims or ())
        if not target or target.count(-1) > 1 or min(target) < -1 or 0 in target:
            return None
        op.stop_at(node.inputs[1])
        result = op.clone(node, [node.inputs[0], target], like=node.output, new_shape=target)
        result.shape = node.output.shape  # The next run of inference may know more.
        return result


class EarliestShape(_ShapeRule):
    """SHAPE reads the first value that has the shape, so it is no extra user inside a chain."""

    roots = ("SHAPE",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        (value,) = node.inputs
        facts = Sizes.of(op.scene)[value]
        if facts.elements is not None or not facts.relatives or node.is_stateful:
            return None
        earliest = facts.relatives[0]
        if earliest is value or not (earliest.producer or earliest.is_input):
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
