"""tflite-micro's greedy memory planner, with the same offsets."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Block(NamedTuple):
    """Bytes that are needed from one step to another, both included."""

    size: int
    first: int
    last: int
    offset: int | None = None
    """Where an offline plan puts it."""


def bytes_in_use(blocks: Sequence[Block]) -> Counter[int]:
    """The bytes that placed blocks cover at each step. Those that overlap count once."""
    covered, ends = Counter[int](), Counter[int]()
    for size, first, last, offset in sorted(blocks, key=lambda each: each.offset or 0):
        start = offset or 0
        for step in range(first, last + 1):
            covered[step] += max(0, start + size - max(start, ends[step]))
            ends[step] = max(ends[step], start + size)
    return covered


def greedy_offsets(blocks: Sequence[Block]) -> list[int]:
    """After the blocks with an offset, the largest goes first, into the lowest gap that holds it.
    Of two that are equally large, the later one goes first."""
    offsets = [0] * len(blocks)
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    ranks = [(block.offset is not None, block.size, place) for place, block in enumerate(blocks)]
    for *_, place in sorted(ranks, reverse=True):
        size, first, last, offset = blocks[place]
        steps = [taken[step] for step in range(first, last + 1)]
        if offset is None:
            offset = 0
            for start, end in sorted(set().union(*steps)):
                if start - offset >= size:
                    break
                offset = max(offset, end)
        offsets[place] = offset
        for step in steps:
            step.append((offset, offset + size))
    return offsets
