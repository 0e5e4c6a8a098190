"""Reconciles the shapes that a file declares with those that inference finds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from circlepass.ir import DYNAMIC, Graph, Node, Shape, Value
from circlepass.limits import MAX_DIMENSION
from circlepass.ops.shapes import ShapeError, infer

_CALLS = ("IF", "STABLEHLO_COMPOSITE", "WHILE")
DEEPEST_CALL = 4


def settle_shapes(graph: Graph) -> None:
    """Make each `Value.shape` one that passes can rely on. What is written stays the same.

    Runtimes work shapes out again, so a file can declare stale ones and still run. That
    goes for the graphs that this one calls too, whose inputs take the size of any argument.
    """
    _settle(graph, 0)


def _settle(graph: Graph, depth: int) -> None:
    for node in graph.nodes:
        try:
            shapes = inferred_shapes(node)
        except ShapeError as error:
            name = node.output.name if node.outputs else None
            raise ShapeError(f"at {node.kind} {name!r}, {error}") from None
        for value, shape in zip(node.outputs, shapes, strict=True):
            declared = value.shape
            tracked = declared is not None and DYNAMIC in declared
            if shape is not None:
                value.shape = completed(shape, declared) if tracked else shape
            elif declared and not tracked and any(DYNAMIC in v.dims for v in node.inputs):
                value.shape = (DYNAMIC,) * len(declared)
        if node.op in _CALLS and depth < DEEPEST_CALL:
            with suppress(ShapeError):  # Whoever settles the called graph hears of it.
                _settle_call(node, depth + 1)


def _settle_call(node: Node, depth: int) -> None:
    for graph in node.subgraphs:
        _loosen(graph.inputs, node.inputs[node.op == "IF" :])
    body = node.option("body_subgraph")
    for graph in [body] if isinstance(body, Graph) else node.subgraphs:
        declared = {value: value.shape for each in graph.nodes for value in each.outputs}
        _settle(graph, depth)
        while graph is body and _loosen(graph.inputs, graph.outputs):  # It grows with each turn.
            for value, shape in declared.items():
                value.shape = shape
            _settle(graph, depth)
        _loosen(node.outputs, graph.inputs if graph is body else graph.outputs)
        if graph is body:
            for other in node.subgraphs:
                _loosen(other.inputs, graph.inputs)


def _loosen(values: Sequence[Value], sources: Sequence[Value]) -> bool:
    """Make dynamic what `values` declare and their `sources` do not bear out."""
    changed = False
    for value, source in zip(values, sources, strict=False):
        if value.shape is None or source.shape is None or value.shape == source.shape:
            continue
        pairs = zip(value.shape, source.shape, strict=False)
        shape = (
            tuple(a if a == b else DYNAMIC for a, b in pairs) if value.rank == source.rank else None
        )
        changed |= shape != value.shape
        value.shape = shape
    return changed


def refine(node: Node) -> bool:
    """Fill in dimensions of the node's results that have become known. Tell if there were any."""
    if all(value.static_shape is not None for value in node.outputs):
        return False
    changed = False
    for value, shape in zip(node.outputs, inferred_shapes(node), strict=True):
        better = completed(value.shape, shape)
        if value and better != value.shape:
            changed, value.shape = True, better
            if not value.is_output:
                value.resize(better)
    return changed


def commit_shapes(graph: Graph) -> None:
    """Have the file declare the shapes that passes see, those of the outputs included."""
    for node in graph.nodes:
        for value in node.outputs:
            if value.shape is not None:
                value.resize(value.shape)
    graph.changed = True


def completed(shape: Shape | None, hint: Shape | None) -> Shape | None:
    """`shape`, with what it leaves open taken from `hint`."""
    if shape is None:
        return hint
    if hint is None or len(hint) != len(shape):
        return shape
    return tuple(
        other if size == DYNAMIC else size for size, other in zip(shape, hint, strict=True)
    )


def placeholder_shapes(graph: Graph, stored: Callable[[Value], Shape | None]) -> dict[Value, Shape]:
    """Sizes for dynamic values that have none `stored`, which fit the stored ones around them.

    A runtime that never resizes, as on a microcontroller, takes these for the real sizes.
    """
    found: dict[Value, Shape] = {}

    def stand_in(value: Value) -> Value:
        if value.static_shape is not None or not value:
            return value
        ones = value.shape and tuple(map(abs, value.shape))
        return replace(value, shape=found.get(value) or stored(value) or ones)

    for node in graph.nodes:
        if any(value.static_shape is None and stored(value) is None for value in node.outputs):
            try:
                shapes = inferred_shapes(replace(node, inputs=[stand_in(v) for v in node.inputs]))
            except ShapeError:
                continue  # The stored sizes contradict each other, so none can be right.
            for value, shape in zip(node.outputs, shapes, strict=True):
                sizes = completed(value.shape, shape)
                if sizes and max(sizes) < 2**31:  # A file holds no larger ones.
                    found[value] = sizes
    return found


def inferred_shapes(node: Node) -> list[Shape | None]:
    types = infer(node)
    if types is None:
        return [None] * len(node.outputs)
    if len(types) != len(node.outputs) or not all(node.outputs):
        raise ShapeError(f"{node.kind} should have {len(types)} results")
    if not all(DYNAMIC <= size <= MAX_DIMENSION for each in types for size in each.shape or ()):
        raise ShapeError(f"a dimension of the result of {node.kind} is out of range")
    return [each.shape for each in types]
