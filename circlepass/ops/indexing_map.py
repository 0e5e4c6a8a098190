"""An operator's indexing map: which elements of its inputs an element of its results reads.

The map has an entry for each axis of the results, which says what place `i` along it reads:

    Direct      place `i` of some inputs
    Sliding     the places under window `i`: a convolution, a pool, a PAD or a concatenation
    Upsampled   place `i // factor` of the data, and some around it
    AxisCut     the `i`th place that a slice keeps
    Regrouped   the same elements in row-major order, under other axes
    None        any place

An axis of an input that no entry names may be read as a whole.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from circlepass.ir import DYNAMIC, Node, Shape
from circlepass.ops.windows import Window

Direct: TypeAlias = dict[int, int]
"""The axes that an axis of the results comes from, by the place of their input.

To cut or permute the results along it, do so to those inputs, and leave the others alone, but for
a slice's bounds. A dynamic size among several may still be a 1 that is broadcast.
"""


class Sliding(NamedTuple):
    axis: int | None
    """The axis of the inputs. None if they lack it, and each counts as one place along it."""
    windows: dict[int, Window]
    """The key is the place of an input. Where inputs are joined, each is padded by the others."""


class Upsampled(NamedTuple):
    """Each place of the data's same axis gives `factor` places, in the same way everywhere."""

    factor: int
    reach: int = 0
    """So many places on either side are read too."""


class AxisCut(NamedTuple):
    """What a SLICE or STRIDED_SLICE does along one axis."""

    axis: int | None
    """The axis of the input, or None for a new one."""
    cut: slice | None
    """The elements that it keeps, or None where that is not known."""
    length: int
    is_dropped: bool = False

    def keeps_all(self, size: int) -> bool:
        if self.cut is None:
            return False
        if size == DYNAMIC:
            return not self.cut.start and self.cut.stop is None and self.cut.step in (None, 1)
        return range(size)[self.cut] == range(size)


class Regrouped(NamedTuple):
    whole: tuple[int, ...] = ()
    """The data's axes of the same fixed size and stride. Only those of size 1 can be several."""


AxisMap: TypeAlias = Direct | Sliding | Upsampled | AxisCut | Regrouped | None
IndexingMap: TypeAlias = list[AxisMap]


@dataclass(frozen=True)
class Axes:
    """The axes of its data that an operator works along. All others pass through it."""

    fixed: tuple[int, ...] = ()
    """It always works along these. Negative ones count from the last."""
    option: str | None = None
    """The option that names one."""
    input: int | None = None
    """The input that lists them."""
    per_axis: Mapping[int, int] = field(default_factory=dict)
    """The inputs with a row for each axis, and what in a row leaves an axis of size 1 alone."""
    channels: Mapping[int, int] = field(default_factory=dict)
    """The weights and biases, and the axis of each that becomes the result's last."""

    def along(self, node: Node, rank: int) -> set[int] | None:
        """The axes that `node` works along at this `rank`. None if the graph computes them."""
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

    def indexing(self, node: Node, places: Iterable[int]) -> IndexingMap | None:
        """The map for data in these `places`. A result of lower rank lacks the worked axes."""
        shapes = {place: node.inputs[place].dims for place in places}
        rank = max(map(len, shapes.values()))
        if (along := self.along(node, rank)) is None:
            return None
        found: IndexingMap = [
            None if n in along else each for n, each in enumerate(aligned(shapes))
        ]
        if node.output.rank != rank:
            found = [each for each in found if each is not None]
        if self.channels and found:
            found[-1] = self.channel_sources(node)
        return found

    def channel_sources(self, node: Node) -> Direct:
        return {n: axis % rank for n, axis in self.channels.items() if (rank := node.input(n).rank)}


def aligned(shapes: Mapping[int, Shape]) -> list[Direct]:
    """The sources of each axis where inputs of these `shapes` broadcast."""
    found = []
    for back in range(max(map(len, shapes.values())), 0, -1):
        axes = {place: len(shape) - back for place, shape in shapes.items() if len(shape) >= back}
        found.append({place: n for place, n in axes.items() if shapes[place][n] != 1} or axes)
    return found
