"""Finds the sizes that a file declares as fixed, and that a caller can change all the same."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import combinations
from typing import TypeAlias

from circlepass.ir import DYNAMIC, DType, Graph, Node, Shape, Value
from circlepass.ops import UNARY, VIEWS, ShapeError, inferred_shapes, reshape_target
from circlepass.ops.propagation import DEEPEST_CALL

Axis: TypeAlias = tuple[Value, int]
Shapes: TypeAlias = dict[Value, Shape | None]

_MAX_MIXED = 5
"""Up to so many axes of one size are tried in every combination."""
_KEEP_COUNT = UNARY | VIEWS | {"TRANSPOSE"}


def resizable(axes: Collection[Axis]) -> list[Axis]:
    """Those of the `axes` of a graph's inputs along which it takes another size too."""
    found: set[Axis] = set()
    for group in dict.fromkeys(_groups(axes)):
        if not found.issuperset(group) and any(
            _takes(group, factor, step) for factor, step in ((1, 1), (2, 0), (1, -1))
        ):
            found.update(group)
    return [axis for axis in axes if axis in found]


def resized(axes: Collection[Axis], factor: int, step: int) -> Shapes:
    """The inputs' shapes, with `size * factor + step` along `axes`."""
    shapes: Shapes = {}
    for value, axis in axes:
        sizes = list(shapes.get(value) or value.shape or ())
        sizes[axis] = sizes[axis] * factor + step
        shapes[value] = tuple(sizes)
    return shapes


def held(graph: Graph) -> set[Value]:
    """The values whose number of elements a RESHAPE fixes, as behind a stride that rounds."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        is_constant = node.op == "RESHAPE" and node.input(1).producer is None
        fixes = is_constant and all(size and size > 0 for size in reshape_target(node) or ())
        if fixes or (node.op in _KEEP_COUNT and node.output in found):
            found.add(node.inputs[0])
    return found


def spread(
    shapes: Shapes,
    former: Shapes,
    *,
    fixed: Collection[Value] = (),
    keeps_depth: bool = False,
    depth: int = 0,
) -> None:
    """Give values these `shapes`, and those below them what follows. `former` gets the old ones.

    Raise a ShapeError where an operator refuses.
    """
    pending: list[tuple[int, int, Node]] = []
    queued: set[Node] = set()
    measured: set[Value] = set()

    def change(value: Value, shape: Shape | None) -> None:
        if shape != value.shape or value in measured:
            former.setdefault(value, value.shape)
            value.shape = shape
            for user in value.users.keys() - queued:
                queued.add(user)
                heapq.heappush(pending, (user.position, len(queued), user))

    for value, shape in shapes.items():
        change(value, shape)
    while pending:
        node = heapq.heappop(pending)[2]
        if _misfits_layer(node, former, keeps_depth):
            raise ShapeError(f"{node.kind} is built for another size")
        if node.op == "SHAPE" or not measured.isdisjoint(node.inputs):
            measured.update(v for v in node.outputs if v.dtype in (DType.INT32, DType.INT64))
        for value, shape in zip(node.outputs, _results(node, keeps_depth, depth), strict=True):
            if value not in fixed:
                change(value, loosened(value, shape))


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


def _groups(axes: Collection[Axis]) -> Iterator[tuple[Axis, ...]]:
    """The axes that may have to change together, as the lengths of tokens and of their mask do."""
    by_size, by_place = defaultdict(list), defaultdict(list)
    for value, axis in axes:
        size = (value.shape or ())[axis]
        by_size[size].append((value, axis))
        for place in (axis, axis - (value.rank or 0)):
            by_place[place, size].append((value, axis))
            by_place[place, 0].append((value, axis))
    yield from map(tuple, (*by_place.values(), *by_size.values()))
    yield from ((axis,) for axis in axes)  # After the groups, which can spare them their trial.
    for alike in by_size.values():
        for count in range(2, len(alike)) if len(alike) <= _MAX_MIXED else ():
            yield from combinations(alike, count)


def _takes(axes: Collection[Axis], factor: int, step: int) -> bool:
    # A size of 1 that only broadcasting lets through is no other size.
    if step < 0 and any((value.shape or ())[axis] <= 2 for value, axis in axes):
        return False
    former: Shapes = {}
    try:
        spread(
            resized(axes, factor, step), former, keeps_depth=any(n + 1 == v.rank for v, n in axes)
        )
    except ShapeError:
        return False
    finally:
        restore(former)
    return True


def _misfits_layer(node: Node, former: Shapes, keeps_depth: bool) -> bool:
    """Kernels take a multiple of their features for groups or for more rows, which none means."""
    if node.op == "TRANSPOSE_CONV" and node.inputs[0].ints and node.inputs[2] in former:
        return DYNAMIC not in (node.inputs[2].shape or ())  # Its result has a constant shape.
    is_layer = node.op in ("CONV_2D", "DEPTHWISE_CONV_2D")
    if not is_layer and not (keeps_depth and node.op == "FULLY_CONNECTED"):
        return False
    source, weights = node.inputs[:2]
    before, after = (former.get(source) or ())[-1:], (source.shape or ())[-1:]
    fitted = is_layer or before == (weights.shape or ())[-1:]
    is_known = bool(before) and DYNAMIC not in (*before, *after)
    return fitted and is_known and before != after and weights not in former


def _results(node: Node, keeps_depth: bool, depth: int) -> list[Shape | None]:
    body = node.option("decomposition_subgraph")
    if not isinstance(body, Graph) or depth > DEEPEST_CALL or not body.nodes:
        return inferred_shapes(node)
    if (len(body.inputs), len(body.outputs)) != (len(node.inputs), len(node.outputs)):
        return inferred_shapes(node)
    former: Shapes = {}
    try:
        given = dict(zip(body.inputs, (value.shape for value in node.inputs), strict=True))
        spread(given, former, keeps_depth=keeps_depth, depth=depth + 1)
        return [value.shape for value in body.outputs]
    finally:
        restore(former)
