"""Shows a graph at the shapes that hold whatever sizes a caller gives its inputs."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from circlepass.analysis.enforced import InputBound, SizeBounds
from circlepass.ir import DYNAMIC, DType, Graph, Node, Shape, Value
from circlepass.ir.copying import reachable_graphs
from circlepass.ops import completed, inferred_shapes, settle_shapes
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


def resizable(graph: Graph, known: Collection[InputBound] = ()) -> Resizable:
    """`known` holds what has been proved of the inputs before, or is taken for granted."""
    called = reachable_graphs([graph])[1:]
    declared = {value: value.shape for each in (graph, *called) for value in each.values}
    # A shape that the user has set is meant.
    inputs = [value for value in graph.inputs if "stored_shape" in value.carried]
    proved: Shapes = {value: loosened(value, None) for value in inputs}
    try:
        while True:
            changed = _spread(graph, proved)
            bounds = SizeBounds(graph.inputs, graph.nodes, declared, known)
            known = set(bounds.of_inputs())
            tighter = bounds.tighter_shapes()
            if not tighter:
                break
            proved |= tighter
            restore(declared)
        if called:
            settle_shapes(graph)
        shapes = {v: v.shape for v, shape in declared.items() if shape != v.shape or v in changed}
        return Resizable(shapes, set(known), set(bounds.nearly_enforced()))
    finally:
        restore(declared)


def _spread(graph: Graph, given: Shapes, depth: int = 0) -> set[Value]:
    """Give the inputs their `given` shapes, and the other values what follows or is `given`."""
    changed = {v for v in graph.inputs if v in given and given[v] != v.shape}
    restore({value: given[value] for value in changed})
    measured: set[Value] = set()
    for node in graph.nodes:
        if changed.isdisjoint(node.inputs):
            continue
        if node.op == "SHAPE" or not measured.isdisjoint(node.inputs):
            measured.update(v for v in node.outputs if v.dtype in (DType.INT32, DType.INT64))
        for value, inferred in zip(node.outputs, _results(node, depth), strict=True):
            # A SQUEEZE that lists no axes has a rank that depends on the sizes.
            shape = inferred if node.op == "SQUEEZE" else loosened(value, inferred)
            shape = completed(shape, given.get(value))
            if shape != value.shape or value in measured:
                changed.add(value)
                value.shape = shape
    return changed


def followed_shapes(nodes: Sequence[Node]) -> Shapes:
    """The shapes of the results of `nodes`, as they follow from what those read alone."""
    with swapped({value: value.shape for node in nodes for value in node.outputs}):
        for node in nodes:
            for value, shape in zip(node.outputs, inferred_shapes(node), strict=True):
                value.shape = loosened(value, shape)
        return {value: value.shape for node in nodes for value in node.outputs}


def loosened(value: Value, inferred: Shape | None) -> Shape | None:
    """The `inferred` shape, or else just the rank that `value` has."""
    return value.shape and (DYNAMIC,) * len(value.shape) if inferred is None else inferred


def restore(former: Mapping[Value, Shape | None]) -> None:
    for value, shape in former.items():
        value.shape = shape


@contextmanager
def swapped(shapes: Mapping[Value, Shape | None]) -> Iterator[None]:
    """Give values these `shapes` for a while."""
    former = {value: value.shape for value in shapes}
    restore(shapes)
    try:
        yield
    finally:
        restore(former)


def _results(node: Node, depth: int) -> list[Shape | None]:
    body = node.option("decomposition_subgraph")
    if not isinstance(body, Graph) or depth > DEEPEST_CALL or not body.nodes:
        return inferred_shapes(node)
    if (len(body.inputs), len(body.outputs)) != (len(node.inputs), len(node.outputs)):
        return inferred_shapes(node)
    with swapped({value: value.shape for value in body.values}):
        given = dict(zip(body.inputs, (value.shape for value in node.inputs), strict=True))
        _spread(body, given, depth + 1)
        return [value.shape for value in body.outputs]
