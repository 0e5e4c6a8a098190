"""Circle's own operators and layouts, lowered to TFLite's builtins by their definitions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

from circlepass.ir import DType, Model, Node, Value
from circlepass.ops.builder import Builder
from circlepass.ops.entry import OPERATORS, entry_of, of_kind
from circlepass.ops.propagation import settle_shapes
from circlepass.ops.shapes import ShapeError
from circlepass.ops.table.layers import SHUFFLED_FLOAT
from circlepass.ops.table.movement import View

Lowering: TypeAlias = Callable[[Builder, Node], Value | None]
"""Builds what a node of one float32 result computes, or returns None where it cannot."""


def lower(model: Model, lowerings: Mapping[str, Lowering]) -> None:
    """Expand each operator that has a lowering. No rule and no guard takes part."""
    for graph in model.graphs:
        nodes = [node for node in graph.nodes if node.op in lowerings]
        try:
            if any(node.op != "FULLY_CONNECTED" or is_circle_only(node) for node in nodes):
                settle_shapes(graph)
        except ShapeError:
            continue
        for node in nodes:
            op = Builder()
            is_float = [value.dtype for value in node.outputs] == [DType.FLOAT32]
            result = lowerings[node.op](op, node) if is_float else None
            if result is not None and _is_shared_and_viewed(node.output):
                result = op.MAXIMUM(result, result)
            if result is None or result.producer is None:
                continue
            graph.remove(node)
            for new in op.nodes:
                new.lineage = node.lineage
                graph.add(new, node.position)
            graph.swap_output(result.producer, result, node.output)
            # onert crashes on a tensor without a name.
            values = (each for new in op.nodes for each in (*new.inputs, *new.outputs) if each)
            for number, value in enumerate(values):
                value.name = value.name or f"{node.output.name}/lowered_{number}"


def _is_shared_and_viewed(result: Value) -> bool:
    """Then it needs memory of its own, as the operator gave it. LiteRT's plain kernels compute the
    last step in place, and then let a reader of the view overwrite what others still need."""
    views, values = of_kind(View), [result]
    for value in values:
        values += [user.output for user in value.users if user.op in views]
    return len(values) > 1 and any(len(each.users) + each.is_visible > 1 for each in values)


def is_circle_only(node: Node) -> bool:
    return entry_of(node.op).is_circle_only or node.option("weights_format") == SHUFFLED_FLOAT


CIRCLE_LOWERINGS: dict[str, Lowering] = {
    op: each.lower for op, each in OPERATORS.items() if each.lower
}
