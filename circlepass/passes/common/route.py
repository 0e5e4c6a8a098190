"""The operators between a layer and an elementwise operator that is to move into it."""

from __future__ import annotations

from dataclasses import dataclass

from circlepass.ir import Node, Value
from circlepass.ops import VIEWS, passed_axes
from circlepass.rewrite.patch import Patch

_MAX_MOVES = 4


@dataclass(frozen=True)
class Route:
    """The values from `start` on. Each is an input of the operator that computes the next."""

    values: tuple[Value, ...]

    @staticmethod
    def of_moves(end: Value) -> Route:
        """The route that leads to `end` through reshapes and transposes."""
        values = [end]
        while (move := values[0].made_by("TRANSPOSE", *VIEWS)) and len(values) <= _MAX_MOVES:
            values.insert(0, move.inputs[0])
        return Route(tuple(values))

    @property
    def start(self) -> Value:
        return self.values[0]

    @property
    def moves(self) -> list[Node]:
        return [value.producer for value in self.values[1:] if value.producer]

    @property
    def channel_axis(self) -> int | None:
        """Where the last axis of `start` ends up, counted from the back, if it stays one axis."""
        axis: int | None = -1
        for move in self.moves:
            axis = None if axis is None else passed_axes(move).get(axis)
        return axis

    def followed(self, op: Patch, new: Value) -> Value:
        """The same operators, on `new` in place of `start`. They keep its quantization."""
        for old, node in zip(self.values, self.moves, strict=False):
            inputs = [new if each is old else each for each in node.inputs]
            result = op.clone(node, inputs, like=node.output)
            if old.quantization == result.quantization:
                result.quantization = new.quantization
            new = result
        return new
