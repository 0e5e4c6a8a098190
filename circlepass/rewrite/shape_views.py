"""The only place that shows the values of a graph under rewrite at other shapes.

`Value.shape` is what a rule may rely on, and `Value.declared_shape` what the file will say.
Targets, costs, guards and replayed rules read `shape` too, so the engine shows them theirs through
this module. No pass may import it: while a rule runs, no shape changes.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

from circlepass.analysis.resizing import Shapes
from circlepass.ir import Node, Value


@contextmanager
def at_shapes(shapes: Shapes, declared: Shapes | None = None) -> Iterator[None]:
    """Show values at these `shapes`. They keep their declared shapes, unless given others."""
    former = [(value, value.shape, value.declared) for value in shapes]
    for value, shape in shapes.items():
        value.shape, value.declared = shape, declared[value] if declared else value.declared_shape
    try:
        yield
    finally:
        for value, shape, declared_shape in former:
            value.shape, value.declared = shape, declared_shape


def at_declared_sizes(nodes: Iterable[Node]) -> AbstractContextManager[None]:
    """Show the operands and results of `nodes` at the sizes that the file declares."""
    return at_shapes(declared_shapes(v for node in nodes for v in (*node.inputs, *node.outputs)))


def declared_shapes(values: Iterable[Value]) -> Shapes:
    """The declared shapes of those `values` that have a resizable size."""
    return {value: value.declared for value in values if value.declared is not None}
