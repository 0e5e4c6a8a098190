"""The rows that each strip of a stage computes and reads, for all possible strips at once."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from circlepass.ir import Array, Value
from circlepass.memory.stages import Passage, Stage

_MOST_BORDERS = 64
_LANES = 4
"""Kernels work on so many channels at once, so a cut along the last axis keeps them together."""


class Style(NamedTuple):
    """A halo is the rows that two neighbouring strips both need."""

    hands_on_halos: bool = False
    """A strip keeps its halo for the next one, which otherwise computes it again."""
    pads_explicitly: bool = False
    """A strip is padded for a convolution, which otherwise computes some rows too many."""
    runs_backwards: bool = False
    """The last rows come first. All rows are then counted from the far end."""


class Rows(NamedTuple):
    """The strip from border `a` to border `b` has the rows from `starts[a]` to `stops[b]`."""

    starts: Array
    stops: Array

    def between(self, a: int, b: int) -> range:
        return range(self.starts[a], self.stops[b])

    def joined(self, other: Rows) -> Rows:
        return Rows(np.minimum(self.starts, other.starts), np.maximum(self.stops, other.stops))


@dataclass(frozen=True, eq=False)
class Strips:
    """The borders are the places at which a strip can begin or end, numbered from 0."""

    stage: Stage
    style: Style

    @cached_property
    def last_border(self) -> int:
        result = self.stage.results[-1]
        return min(self.stage.rows(result) // self._grain(result), _MOST_BORDERS)

    def _grain(self, result: Value) -> int:
        return _LANES if self.stage.axes[result] == len(result.dims) - 1 else 1

    @cached_property
    def passages(self) -> list[Passage]:
        _, pads, is_mirrored = self.style
        found = (
            e.with_explicit_padding() if pads and e.can_be_padded else e
            for e in self.stage.passages
        )
        return [replace(each, is_mirrored=True) for each in found] if is_mirrored else [*found]

    def share(self, result: Value) -> Rows:
        """The rows that a strip adds to a result of the stage."""
        rows, grain = self.stage.rows(result), self._grain(result)
        borders = np.arange(self.last_border + 1) * (rows // grain) // self.last_border * grain
        borders[-1] = rows
        return Rows(borders, borders)

    @cached_property
    def _traced(self) -> tuple[list[Rows], dict[Value, Rows]]:
        needed = {each: self.share(each) for each in self.stage.results}
        computed = []
        for each in reversed(self.passages):
            rows, *others = (needed[value] for value in each.node.outputs if value in needed)
            for other in others:
                rows = rows.joined(other)
            if self.style.hands_on_halos:
                done = np.concatenate([[0], rows.stops[1:]])
                rows = Rows(np.maximum(rows.starts, done), rows.stops)
            computed.append(rows)
            read = Rows(*each.reads(*rows))
            for value in (each.node.inputs[place] for place in each.sources):
                if not value.buffer:
                    needed[value] = read.joined(needed.get(value, read))
        return computed[::-1], needed

    @property
    def computed(self) -> list[Rows]:
        """For each operator, the rows that a strip wants of it."""
        return self._traced[0]

    @property
    def needed(self) -> dict[Value, Rows]:
        """For each tensor, the rows that a strip reads."""
        return self._traced[1]
