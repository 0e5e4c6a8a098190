"""Places groups of blocks in as few bytes as it can. No block meets another that is alive too."""

from __future__ import annotations

from collections.abc import Sequence
from heapq import heappop, heappush
from operator import add
from random import Random
from typing import TypeAlias

from circlepass.targets.micro.greedy import Block

Figure: TypeAlias = Sequence[Block]
"""Blocks that move together. Their offsets count from the figure's start."""

_EFFORT_OF_A_MOVE = 1200
"""A usual move looks at so many neighbours. Where moves take more, there are fewer of them."""


def _extent(figure: Figure) -> int:
    return max((each.offset or 0) + each.size for each in figure)


def packed(figures: Sequence[Figure], ceiling: int, moves: int) -> tuple[int, list[int]]:
    """The bytes that it takes, and where each figure starts. It stops under `ceiling`."""
    packing = _Packing(figures, ceiling)
    best = packing.height(), [*packing.starts]
    for _ in range(moves):
        if best[0] <= ceiling or packing.effort > moves * _EFFORT_OF_A_MOVE:
            break
        packing.try_a_move()
        if (height := packing.height()) < best[0]:
            best = height, [*packing.starts]
    return best


class _Packing:
    """Each figure in turn goes into the gap nearest to its own end of the arena.

    A local search changes the turns and the ends, around the figures that stick out.
    """

    def __init__(self, figures: Sequence[Figure], ceiling: int) -> None:
        self._extents, self._forbidden = [*map(_extent, figures)], _forbidden(figures)
        self._neighbours = [sorted({each[0] for each in own}) for own in self._forbidden]
        self._random = Random(0).random  # Of its methods, only this is the same in every Python.
        areas = [sum(map(_area, figure)) for figure in figures]
        self._turns = [(-float(area), number) for number, area in enumerate(areas)]
        # A tensor that is filled or freed row by row has its longest-lived rows against the end.
        self._is_high = [*map(_is_top_heavy, figures)]
        self.starts = [0] * len(figures)
        self.ceiling, self.effort = ceiling, 0
        for _, number in sorted(self._turns):
            self.starts[number] = self._gap(number)

    def height(self) -> int:
        return max(map(add, self.starts, self._extents), default=0)

    def try_a_move(self) -> None:
        """Change a figure at or beside one that sticks out, and undo that if it does harm."""
        if not (outside := [n for n, at in enumerate(self.starts) if self._excess(n, at)]):
            return
        number = self._one_of(outside)
        while self._neighbours[number] and self._random() < 0.55:
            pair = self._one_of(self._neighbours[number]), self._one_of(self._neighbours[number])
            number = max(pair, key=self._extents.__getitem__)
        turn, is_high = self._turns[number], self._is_high[number]
        kind = self._random()
        if kind < 0.6:
            self._is_high[number] = not is_high
        if kind > 0.4 and self._neighbours[number]:
            other = self._turns[self._one_of(self._neighbours[number])]
            self._turns[number] = other[0] + self._random() * (-1 if other < turn else 1), number
        moved = self._settle([number, *self._neighbours[number]])
        if (
            sum(self._excess(n, self.starts[n]) - self._excess(n, at) for n, at in moved.items())
            > 0
        ):
            self._turns[number], self._is_high[number] = turn, is_high
            for each, start in moved.items():
                self.starts[each] = start

    def _one_of(self, numbers: list[int]) -> int:
        return numbers[int(self._random() * len(numbers))]

    def _excess(self, number: int, start: int) -> int:
        return max(0, start + self._extents[number] - self.ceiling)

    def _settle(self, numbers: list[int]) -> dict[int, int]:
        """Place these again, and all that they push aside. Return the old starts that changed."""
        turns, seen, moved = self._turns, set(numbers), {}
        pending = sorted(turns[each] for each in numbers)
        while pending:
            turn = heappop(pending)
            number = turn[1]
            if (start := self._gap(number)) != self.starts[number]:
                moved[number], self.starts[number] = self.starts[number], start
                for other in self._neighbours[number]:
                    if other not in seen and turns[other] > turn:
                        seen.add(other)
                        heappush(pending, turns[other])
        return moved

    def _gap(self, number: int) -> int:
        starts, turns, turn = self.starts, self._turns, self._turns[number]
        self.effort += len(self._forbidden[number])
        taken = [
            (starts[other] + low, starts[other] + high)
            for other, low, high in self._forbidden[number]
            if turns[other] < turn
        ]
        if self._is_high[number]:
            top = self.ceiling - self._extents[number]
            start = -_first_free([(-high, -low) for low, high in taken], -top)
            if start >= 0:
                return start
        return _first_free(taken, 0)


def _first_free(taken: list[tuple[int, int]], start: int) -> int:
    for low, high in sorted(taken):
        if start <= low:
            break
        if high > start:
            start = high
    return start


def _area(block: Block) -> int:
    return block.size * (block.last - block.first + 1)


def _is_top_heavy(figure: Figure) -> bool:
    middle = _extent(figure)
    return sum(_area(each) * (2 * (each.offset or 0) + each.size - middle) for each in figure) > 0


def _forbidden(figures: Sequence[Figure]) -> list[list[tuple[int, int, int]]]:
    """For each figure: another, and the open range of distances from it at which they collide."""
    found: list[set[tuple[int, int, int]]] = [set() for _ in figures]
    alive: list[tuple[int, Block]] = []
    blocks = [(number, block) for number, figure in enumerate(figures) for block in figure]
    for number, block in sorted(blocks, key=lambda each: each[1].first):
        alive = [each for each in alive if each[1].last >= block.first]
        for other, old in alive:
            if other != number:
                distance = (old.offset or 0) - (block.offset or 0)
                found[number].add((other, distance - block.size, distance + old.size))
                found[other].add((number, -distance - old.size, block.size - distance))
        alive.append((number, block))
    return [*map(_joined, found)]


def _joined(ranges: set[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    joined: list[tuple[int, int, int]] = []
    for other, low, high in sorted(ranges):
        if joined and joined[-1][0] == other and low < joined[-1][2]:
            joined[-1] = other, joined[-1][1], max(high, joined[-1][2])
        else:
            joined.append((other, low, high))
    return joined
