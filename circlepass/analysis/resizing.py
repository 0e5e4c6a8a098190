"""Finds the shapes that hold whatever sizes a caller gives a graph's inputs. It works on copies."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

from circlepass.analysis.enforced import InputBound, SizeBounds
from circlepass.ir import DYNAMIC, DType, Graph, Node, Shape, Value
from circlepass.ir.copying import Copier
from circlepass.ops import ShapeError, completed, inferred_shapes, settle_shapes
from circlepass.ops.propagation import DEEPEST_CALL

Shapes: TypeAlias = dict[Value, Shape | None]


@dataclass(frozen=True)
class Resizable:
    """What a caller can change of a graph."""

    shapes: Shapes
    """The shapes that can change, with DYNAMIC for each size that nothing enforces. The integers
    that are computed from such shapes are listed too."""
    bounds: set[InputBound]
    nearly_enforced: set[tuple[Value, int]]


def resizable(original: Graph, known: Collection[InputBound] = ()) -> Resizable:
    """Analyse a graph, given the bounds on its inputs that are `known` or taken for granted."""
    copier = Copier()
    graph = copier.graph(original)
    originals = {copy: value for value, copy in copier.values.items() if value}
    known = {(copier.value(value), axis, bound) for value, axis, bound in known}
    # A shape that the user has set is meant.
    proved: Shapes = {v: _loosened(v, None) for v in graph.inputs if "stored_shape" in v.carried}
    while True:
        for copy, value in originals.items():
            copy.shape = copy.declared = value.declared_shape
        changed = _spread(graph, proved)
        bounds = SizeBounds(graph.inputs, graph.nodes, known)
        known = set(bounds.of_inputs())
        if not (tighter := bounds.tighter_shapes()):
            break
        proved |= tighter
    if len(copier.graphs) > 1:
        settle_shapes(graph)
    return Resizable(
        {originals[v]: v.shape for v in originals if v.shape != v.declared or v in changed},
        {(originals[value], axis, bound) for value, axis, bound in known},
        {(originals[value], axis) for value, axis in bounds.nearly_enforced()},
    )


def _spread(graph: Graph, given: Shapes, depth: int = 0) -> set[Value]:
    """Give the inputs their `given` shapes, and the other values what follows or is `given`."""
    changed = {v for v in graph.inputs if v in given and given[v] != v.shape}
    for value in changed:
        value.shape = given[value]
    measured: set[Value] = set()
    for node in graph.nodes:
        if changed.isdisjoint(node.inputs):
            continue
        if node.op == "SHAPE" or not measured.isdisjoint(node.inputs):
            measured.update(v for v in node.outputs if v.dtype in (DType.INT32, DType.INT64))
        for value, inferred in zip(node.outputs, _results(node, depth), strict=True):
            # A SQUEEZE that lists no axes has a rank that depends on the sizes.
            shape = inferred if node.op == "SQUEEZE" else _loosened(value, inferred)
            shape = completed(shape, given.get(value))
            if shape != value.shape or value in measured:
                changed.add(value)
                value.shape = shape
    return changed


def _results(node: Node, depth: int) -> list[Shape | None]:
    try:
        return _inferred_through_calls(node, depth)
    except ShapeError:
        # A wrong pass can leave shapes that do not fit. Verification then names that pass.
        return [None] * len(node.outputs)


def _inferred_through_calls(node: Node, depth: int) -> list[Shape | None]:
    body = node.option("decomposition_subgraph")
    if not isinstance(body, Graph) or depth > DEEPEST_CALL or not body.nodes:
        return inferred_shapes(node)
    if (len(body.inputs), len(body.outputs)) != (len(node.inputs), len(node.outputs)):
        return inferred_shapes(node)
    body = Copier().graph(body)  # Other composites may call it at other shapes.
    given = dict(zip(body.inputs, (value.shape for value in node.inputs), strict=True))
    _spread(body, given, depth + 1)
    return [value.shape for value in body.outputs]


def reinferred(nodes: Iterable[Node]) -> dict[Value, Value]:
    """Copies of the results of `nodes`, in the shapes that follow from the operands alone."""
    copies: dict[Value, Value] = {}
    for node in nodes:
        inputs = [copies.get(value, value) for value in node.inputs]
        clone = replace(node, inputs=inputs, outputs=[value.detached() for value in node.outputs])
        shapes = inferred_shapes(clone)
        for value, copy, shape in zip(node.outputs, clone.outputs, shapes, strict=True):
            copy.shape, copy.declared = _loosened(value, shape), value.declared_shape
            copy.producer, copies[value] = clone, copy
    return copies


def producers(values: Iterable[Value]) -> list[Node]:
    return [*dict.fromkeys(value.producer for value in values if value.producer)]


def _loosened(value: Value, inferred: Shape | None) -> Shape | None:
    """The `inferred` shape, or else just the rank that `value` has."""
    if inferred is not None:
        return inferred
    return value.shape and (DYNAMIC,) * len(value.shape)
