"""Keeps a rewrite right for callers who resize an input of fixed shape.

Rules see each size that can change in that way as dynamic, so none can rely on it, or pin it.
The guards, the verifier and the file see the sizes that the model declares.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice

from circlepass.analysis.failure import MatchFailure
from circlepass.analysis.resizing import (
    Axis,
    Shapes,
    held,
    loosened,
    resizable,
    resized,
    restore,
    spread,
    swapped,
)
from circlepass.ir import DYNAMIC, Graph, Node, Value
from circlepass.ir.copying import reachable_graphs
from circlepass.ops import ShapeError, completed, inferred_shapes, refine, settle_shapes
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region

_RULE_REACH = 16
"""How many operators above its root a rule that `trusts_sizes` sees them."""
_MAX_USERS = 32


class Resizing:
    def __init__(self) -> None:
        self._axes: dict[Graph, list[Axis]] = {}
        self.declared: Shapes = {}
        """The shapes of the values that rules now see as more dynamic than they are."""
        self.has_refused = False
        """A rewrite can leave the shapes below it too loose, so a fresh look may allow more."""

    def finds_fewer(self, graphs: Iterable[Graph]) -> bool:
        """Probe the inputs of `graphs`, and tell whether fewer axes than before can change."""
        before = self._axes
        self._axes = {
            graph: resizable(before[graph] if graph in before else _fixed_axes(graph))
            for graph in graphs
            if graph.nodes  # Which also puts them in order.
        }
        return self._axes != before

    @contextmanager
    def as_dynamic(self) -> Iterator[None]:
        graphs = [graph for graph, axes in self._axes.items() if axes]
        self.has_refused = False
        try:
            for graph in graphs:
                self._loosen(graph)
            yield
        finally:
            restore({v: completed(shape, v.shape) for v, shape in self.declared.items()})
            self.declared = {}
            for graph in reachable_graphs(graphs):
                for node in graph.nodes:
                    with suppress(ShapeError):
                        refine(node)

    def _loosen(self, graph: Graph) -> None:
        called = reachable_graphs([graph])[1:]
        before = {v: v.shape for each in (called and [graph, *called]) for v in each.values}
        former: Shapes = {}
        spread(resized(self._axes[graph], 0, DYNAMIC), former, fixed=held(graph))
        if called:
            settle_shapes(graph)
        changed = {v: shape for v, shape in (former | before).items() if shape != v.shape}
        self.declared.update({v: s for v, s in changed.items() if v not in self.declared})

    def trusting(
        self, context: Context, root: Node, propose: Callable[[], Region | None]
    ) -> Region | None:
        """Run a rule on the declared shapes. Other rules see its new values as dynamic again."""
        if not (near := self.declared and self._near({*root.outputs}, _RULE_REACH)):
            return propose()
        context.scratch.clear()
        with swapped(near):
            region = propose()
        context.scratch.clear()
        for node in region.new_nodes if region else ():
            for value, shape in zip(node.outputs, inferred_shapes(node), strict=True):
                self.declared.setdefault(value, value.shape)
                value.shape = loosened(value, shape)
        return region

    def check(self, region: Region, guards: Callable[[], None]) -> None:
        """Run the `guards` on the declared shapes, and keep those of a patch that passes."""
        near = self.declared and self._near(_touched(region), 0)
        if not near:
            return guards()
        made = {value: value.shape for node in region.new_nodes for value in node.outputs}
        with swapped(near | made):
            _declare(region)
            guards()
            declared = {v: v.shape for v, shape in made.items() if shape != v.shape}
        for old, new in region.patch.replacements.items():
            if old.shape != new.shape:
                self.has_refused = True
                raise MatchFailure("this would be wrong, or fail, once an input is resized", old)
        return self.declared.update(declared)

    def times(self, region: Region) -> tuple[float, float]:
        """The region's estimates at the declared sizes, at which the model is most likely run."""
        near = self.declared and self._near(_touched(region), 0)
        if not near:
            return region.times()
        with swapped(near | {v: v.shape for node in region.new_nodes for v in node.outputs}):
            _declare(region)
            return region.times()

    def _near(self, values: set[Value], reach: int) -> Shapes:
        """The declared shapes of `values`, and of those up to `reach` operators above them."""
        fresh = values
        for _ in range(reach):
            nodes = {value.producer for value in fresh if value.producer}
            fresh = {v for node in nodes for v in (*node.inputs, *node.outputs)} - values
            values = values | fresh
        return {value: self.declared[value] for value in values if value in self.declared}


def _fixed_axes(graph: Graph) -> list[Axis]:
    """Of the inputs whose shapes are the file's. One that the user has set is meant."""
    stored = (value for value in graph.inputs if "stored_shape" in value.carried)
    return [(v, axis) for v in stored for axis, size in enumerate(v.shape or ()) if size > 0]


def _touched(region: Region) -> set[Value]:
    """The operands and results of the region, of what feeds it, and of its fellow readers."""
    ends = (*region.read, *region.patch.replacements)
    nodes = chain(
        region.nodes,
        (value.producer for value in region.read if value.producer),
        *(islice(value.users, _MAX_USERS) for value in ends if value.buffer is None),
    )
    return {*region.read, *(v for node in nodes for v in (*node.inputs, *node.outputs))}


def _declare(region: Region) -> None:
    olds = {new: old for old, new in region.patch.replacements.items()}
    for node in region.new_nodes:
        try:
            shapes = inferred_shapes(node)
        except ShapeError as error:
            raise MatchFailure(f"the replacement does not fit: {error}") from None
        for value, shape in zip(node.outputs, shapes, strict=True):
            hint = olds[value].shape if value in olds else None
            value.shape = completed(completed(value.shape, shape), hint)
