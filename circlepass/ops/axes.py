"""How axes pass through an operator."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from circlepass.ir import Node, Shape

Sources: TypeAlias = list[dict[int, int] | None]
"""For each axis of the results, the axes that it comes from, by the place of their input.

To cut or permute the results along it, do so to those inputs, and leave alone the ones that it
does not list, but for a slice's bounds. A dynamic size among several may still be a 1 that is
broadcast. None stands for an axis along which the operator mixes, moves or makes elements.
"""


@dataclass(frozen=True)
class Axes:
    """Says which axes of its data an operator works along. All others pass through it."""

    fixed: tuple[int, ...] = ()
    """Always these. Negative ones count from the last."""
    option: str | None = None
    """The option that names one."""
    input: int | None = None
    """The input that lists them."""
    per_axis: Mapping[int, int] = field(default_factory=dict)
    """The inputs with a row for each axis, and what in a row leaves an axis of size 1 alone."""
    channels: Mapping[int, int] = field(default_factory=dict)
    """The weights and biases, and the axis of each that becomes the result's last."""

    def along(self, node: Node, rank: int) -> set[int] | None:
        """Those that it works along, for data of this `rank`. None if the graph computes them."""
        found = [*self.fixed, *([node.option(self.option)] if self.option else ())]
        if self.input is not None:
            if (listed := node.input(self.input).ints) is None:
                return None
            found += listed
        for place, neutral in self.per_axis.items():
            if (rows := node.input(place).const) is None:
                return None
            found += [n for n, row in enumerate(np.atleast_1d(rows)) if (row != neutral).any()]
        return {axis % rank for axis in found} if rank else set()

    def sources(self, node: Node, places: Iterable[int]) -> Sources | None:
        """For the data in these `places`. A result of lower rank has lost the axes worked along."""
        shapes = {place: node.inputs[place].shape or () for place in places}
        rank = max(map(len, shapes.values()))
        if (along := self.along(node, rank)) is None:
            return None
        found: Sources = [None if n in along else each for n, each in enumerate(aligned(shapes))]
        if node.output.rank != rank:
            found = [each for each in found if each is not None]
        if self.channels and found:
            found[-1] = self.channel_sources(node)
        return found if len(found) == node.output.rank else None

    def channel_sources(self, node: Node) -> dict[int, int]:
        return {n: axis % rank for n, axis in self.channels.items() if (rank := node.input(n).rank)}


def aligned(shapes: Mapping[int, Shape]) -> list[dict[int, int]]:
    """The sources of each axis where inputs of these `shapes` broadcast."""
    found = []
    for back in range(max(map(len, shapes.values())), 0, -1):
        axes = {place: len(shape) - back for place, shape in shapes.items() if len(shape) >= back}
        found.append({place: n for place, n in axes.items() if shapes[place][n] != 1} or axes)
    return found
