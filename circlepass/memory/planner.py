"""The offline memory plan: an offset in the arena for each computed tensor of the main graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import NamedTuple

from circlepass.formats import written_sizes
from circlepass.formats.memory_plan import came_with_plan
from circlepass.ir import Graph, Model, Node, Shape, Value
from circlepass.limits import MAX_PLANNED_BYTES
from circlepass.memory.packing import Figure, packed
from circlepass.memory.sharing import Group, Overlay, Sharing, overlays
from circlepass.ops import ShapeError, inferred_shapes
from circlepass.targets.micro.arena import Arena, arena_of
from circlepass.targets.micro.builds import aligned
from circlepass.targets.micro.greedy import Block, bytes_in_use

_CEILINGS = 4
_CLOSE_ENOUGH = 1.003


class _Puzzle(NamedTuple):
    groups: list[Group]
    figures: list[Figure]
    """One for each group, and then the gaps."""

    def in_use(self) -> Counter[int]:
        total = Counter[int]()
        for figure in self.figures:
            total.update(bytes_in_use(figure))
        return total


class Planner:
    """It takes any plan off `model`."""

    def __init__(self, model: Model) -> None:
        model.drop_plan()
        self._model, self._shapes = model, written_sizes(model.main)
        self._unplanned = arena = arena_of(model)
        owned = zip(arena.largest.owners, arena.largest.blocks, strict=True)
        tensors = {v: block._replace(offset=0) for v, block in owned if isinstance(v, Value)}
        self.blocks = {v: b for v, b in tensors.items() if v in self._shapes and b.first >= 0}
        self.scratch = _scratch_sizes(arena)
        # The runtime places these itself, and finds the gaps that are left for them.
        self._gaps = [block for value, block in tensors.items() if value not in self.blocks]
        self._gaps += (Block(size, *arena.spans[node], 0) for node, size in self.scratch.items())
        self._overlays = [
            each
            for node in model.main.nodes
            for each in overlays(node, self._shapes)
            if each.whole in self.blocks and each.part in self.blocks
        ]
        self._tightest = self._puzzle(self._overlays)
        in_use = self._tightest.in_use()
        self._least = max(in_use.values(), default=0)
        self.live = [max(in_use[n] for n in range(a, b + 1)) for a, b in arena.spans.values()]
        """The bytes that each operator needs at least, with all that is alive beside it."""

    def apply(self, moves: int = 100) -> Arena:
        """Give the model a plan if that makes its arena smaller. Return the arena.

        `moves` bounds each attempt of the search for a packing.
        """
        graph, old = self._model.main, self._unplanned
        if self._least > MAX_PLANNED_BYTES // 2 or not _has_true_sizes(graph, self._shapes):
            return old
        graph.set_plan(self._offsets(moves))
        new = arena_of(self._model)
        if new.enough < old.enough + came_with_plan(self._model) and new.wheel <= old.wheel:
            return new
        graph.set_plan({})
        return old

    def _puzzle(self, wanted: list[Overlay]) -> _Puzzle:
        groups = Sharing(self.blocks, wanted).groups
        figures = [[self.blocks[v]._replace(offset=at) for v, at in e.items()] for e in groups]
        return _Puzzle(groups, [*figures, *([each] for each in self._gaps)])

    def _offsets(self, moves: int) -> dict[Value, int]:
        # Sharing that the peak does not need often just makes the figures harder to place.
        crowded = {step for step, size in self._puzzle([]).in_use().items() if size > self._least}
        needed = [each for each in self._overlays if not crowded.isdisjoint(self._steps(each))]
        puzzles = self._puzzle(needed), self._tightest
        found: list[tuple[int, list[Group], list[int]]] = []
        ceiling = missed = self._least
        for _ in range(_CEILINGS):
            for groups, figures in puzzles:
                height, starts = packed(figures, ceiling, moves)
                found.append((height, groups, starts))
                if height <= ceiling:
                    break
            height, groups, starts = min(found, key=lambda each: each[0])
            missed = ceiling if height > ceiling else missed
            if height <= missed * _CLOSE_ENOUGH:
                break
            ceiling = aligned((missed + height) // 2)
        placed = zip(groups, starts, strict=False)
        return {value: start + at for group, start in placed for value, at in group.items()}

    def _steps(self, overlay: Overlay) -> range:
        """The steps at which it saves bytes."""
        whole, part = self.blocks[overlay.whole], self.blocks[overlay.part]
        return range(max(whole.first, part.first), min(whole.last, part.last) + 1)


def _has_true_sizes(graph: Graph, shapes: Mapping[Value, Shape]) -> bool:
    """Some kernels work out their result's size anew, and the plan would not follow them."""
    for node in graph.nodes:
        operands = [v if v.buffer or not v else replace(v, shape=shapes[v]) for v in node.inputs]
        with suppress(ShapeError):
            found = inferred_shapes(replace(node, inputs=operands))
            for value, shape in zip(node.outputs, found, strict=True):
                if shape and min(shape) >= 0 and prod(shape) != prod(shapes[value]):
                    return False
    return True


def _scratch_sizes(arena: Arena) -> Counter[Node]:
    """The room that a plan has to leave for each operator's scratch buffers.

    A build with a smaller persistent part has that much to spare above the plan.
    """
    most, largest = Counter[Node](), max(each.persistent for each in arena.layouts.values())
    for layout in arena.layouts.values():
        own = Counter[Node]()
        for owner, block in zip(layout.owners, layout.blocks, strict=True):
            if isinstance(owner, Node) and owner in arena.spans:
                own[owner] += block.size
        most |= Counter({n: size for n, size in own.items() if size > largest - layout.persistent})
    return most
