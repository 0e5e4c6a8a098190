"""Trials that aim at what a region holds: its constants, its sums and its tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from circlepass.ir import Array, Graph, Node, Value
from circlepass.ops import COMPARISONS, ELEMENTWISE, MOVEMENT, VIEWS, names
from circlepass.runtime.roles import LOOKUPS, SENTINEL, is_size, rows_indexed
from circlepass.runtime.sampling import sample
from circlepass.verify.regions.identity import content, scheme
from circlepass.verify.regions.landmarks import (
    THRESHOLDS,
    landmarks,
    nodes_within,
    numbers_in,
    traced,
)

_OFFSET = 1e4
"""A sum that cancels this has three digits left, and one that cancels its square has none."""
_SMALL = 1 << 14
_SMALLEST_FILL = 100.0
_FARTHEST = 1e15
"""Its square is still a float32."""
_MOST_TRIALS, _MOST_LANDMARKS = 16, 256
_MOST_TABLE_TRIALS, _TABLE_ELEMENTS, _TABLE_BATCH = 512, 1 << 25, 1 << 21
_POINTWISE = ELEMENTWISE | VIEWS | names("CAST DEQUANTIZE FLOOR_DIV FLOOR_MOD SELECT TRANSPOSE")
_NO_SUMS = _POINTWISE | names("FULLY_CONNECTED IF WHILE")
"""Beside only these, an EXP is no part of a softmax."""
_PERIODIC = names("COS FLOOR_MOD SIN")
"""Far from 0, the last bit of their input already shows."""
_BY_ROW = ELEMENTWISE | names("CAST DEQUANTIZE EMBEDDING_LOOKUP FULLY_CONNECTED GATHER")

Inputs = list[Array]


class Probes:
    """Each trial is `first`, an ordinary one, with some inputs replaced. Sizes never are."""

    def __init__(self, old: Graph, new: Graph, first: Sequence[Array]) -> None:
        self._old, self._new, self._first = old, new, first
        self._nodes = nodes_within(old, new)
        self._rng = np.random.default_rng(0)
        self._rows = [*map(rows_indexed, old.inputs)]
        self._has_fill = _has_fill(self._nodes)
        self._marks = [
            sample(each[np.abs(each) < _SMALLEST_FILL] if self._has_fill else each, _MOST_LANDMARKS)
            for each in map(np.union1d, landmarks(old), landmarks(new))
        ]
        free = [n for n, v in enumerate(old.inputs) if first[n].size and not is_size(v)]
        self._quantized = [n for n in free if old.inputs[n].is_quantized and self._rows[n] is None]
        plain = [n for n in free if not old.inputs[n].is_quantized]
        self._floats = [n for n in plain if first[n].dtype.kind == "f" and self._rows[n] is None]
        self._integers = [n for n in plain if first[n].dtype.kind == "i" and first[n].itemsize > 2]
        self._ids = [n for n in plain if self._rows[n] is not None]

    def trials(self) -> list[Inputs]:
        """Return the probes that run among the ordinary trials."""
        if all(node.op in MOVEMENT for node in self._nodes):
            return []  # It treats all numbers alike.
        kinds = self._ties, self._offsets, self._far, self._edges, self._at_comparisons, self._whole
        return [trial for kind in kinds for trial in kind()]

    def separate_trials(self) -> Iterator[list[Inputs]]:
        """Yield groups of probes whose results are on another scale than the ordinary trials'."""
        centred = [n for n in self._floats if np.abs(self._marks[n]).max(initial=0) >= _OFFSET]
        if centred and any(node.op in ("ADD", "SUB") for node in self._nodes):
            yield [self._with(centred, self._centred)]
        yield from self._tables()

    def _ties(self) -> Iterator[Inputs]:
        """Yield equal elements, and rows of zeros along each axis."""
        if places := self._floats + self._quantized:
            yield self._with(places, self._tied)
            if any(node.op not in _POINTWISE for node in self._nodes):
                yield self._with(places, lambda n: self._filled(self._zero(n), n))

    def _tied(self, place: int) -> Array:
        shape = self._first[place].shape
        numbers = np.asarray(self._rng.integers(-2, 3, shape, np.int8), np.float32)
        for axis, size in enumerate(shape):
            if size > 2:
                numbers[(*[slice(None)] * axis, self._rng.integers(size))] = 0
        return np.asarray(numbers + self._zero(place))

    def _zero(self, place: int) -> int:
        value = self._old.inputs[place]
        quantization = value.quantization if value.is_quantized else None
        return int(next(iter(quantization.zero_point), 0)) if quantization else 0

    def _offsets(self) -> Iterator[Inputs]:
        """A sum in another order shows only where its terms cancel."""
        has_sums = any(node.op not in _POINTWISE for node in self._nodes) or (
            any(
                n.op in ("ADD", "SUB") and not any(v.is_const for v in n.inputs)
                for n in self._nodes
            )
            and not any(node.op in _PERIODIC for node in self._nodes)
        )
        if self._floats and has_sums and not self._has_fill:
            is_small = sum(self._first[n].size for n in self._floats) <= _SMALL
            for offset in (_OFFSET, 10 * _OFFSET) if is_small else (_OFFSET,):
                yield self._with(self._floats, partial(self._shifted, offset))

    def _shifted(self, offset: float, place: int) -> Array:
        return np.asarray(self._first[place] + offset)

    def _centred(self, place: int) -> Array:
        marks = self._marks[place]
        return self._shifted(marks[np.abs(marks).argmax()], place)

    def _far(self) -> Iterator[Inputs]:
        """Behind a layer, a large threshold cannot be aimed at, and can still be passed."""
        limits = [numbers_in(v) for n in self._nodes if n.op in THRESHOLDS for v in n.inputs]
        sizes = np.abs(np.concatenate([[0], *limits]))
        largest = sizes[sizes < _FARTHEST].max()
        if self._floats and largest >= SENTINEL and not self._has_fill:
            for scale in (4 * largest, min(1000 * largest, _FARTHEST)):
                yield self._with(self._floats, partial(self._scaled, scale))

    def _scaled(self, scale: float, place: int) -> Array:
        return np.asarray(self._first[place] * np.float64(scale))

    def _edges(self) -> Iterator[Inputs]:
        """Probe each landmark and both its sides. Indices go apart: they may miss their table."""
        indices = [n for n in self._integers if n in self._ids]
        for places in (self._floats + [n for n in self._integers if n not in indices], indices):
            points = {n: self._around(n) for n in places if self._marks[n].size}
            needed = [-(-2 * each.size // self._first[n].size) for n, each in points.items()]
            count = min(max(needed, default=0), _MOST_TRIALS)
            orders = {n: self._dealt(each, count, n) for n, each in points.items()}
            for trial in range(count):
                yield self._with([*points], {n: o[trial] for n, o in orders.items()}.__getitem__)

    def _at_comparisons(self) -> Iterator[Inputs]:
        """Put all elements at once on a number that they are compared with: one may dominate."""
        pairs = zip(*(traced(each, {}, _compared) for each in (self._old, self._new)), strict=True)
        for place, pair in enumerate(pairs):
            if place in self._floats or (place in self._integers and place not in self._ids):
                for mark in sample(np.intersect1d(np.union1d(*pair), self._marks[place]), 4):
                    yield self._with([place], partial(self._filled, mark))

    def _filled(self, number: float, place: int) -> Array:
        return np.full(self._first[place].shape, number)

    def _around(self, place: int) -> Array:
        marks = self._marks[place][:, None]
        if place in self._integers:
            return np.unique(np.rint(marks) + np.arange(-1, 2))
        return np.unique(marks * [0.5, 0.999, 1, 1.001, 2] + (marks == 0) * [-1, -1e-3, 0, 1e-3, 1])

    def _dealt(self, points: Array, count: int, place: int) -> Array:
        """Deal the points over `count` trials, which hold all of them if they have room."""
        first = self._first[place]
        order = np.resize(self._rng.permutation(points), count * first.size)
        return self._rng.permutation(order).reshape(count, *first.shape)

    def _whole(self) -> Iterator[Inputs]:
        """Yield negative integers, ties, and integers that a float32 or an int32 cannot hold."""
        free = [n for n in self._integers if n not in self._ids]
        for _ in range(4 if any(self._first[n].size < 16 for n in free) else bool(free)):
            yield self._with(free, self._tied)
            if not self._has_fill:
                yield self._with(free, partial(self._integers_below, 12))
                yield self._with(free, partial(self._integers_below, 40))
        if guarded := [n for n in self._integers if n in self._ids and self._marks[n].size]:
            yield self._with(guarded, lambda n: -1 - self._first[n])

    def _integers_below(self, bits: int, place: int) -> Array:
        first = self._first[place]
        powers = self._rng.uniform(0, min(bits, 8 * first.itemsize - 2), first.shape)
        return np.asarray(np.floor(2**powers) * self._rng.choice([-1, 1], first.shape))

    def _tables(self) -> Iterator[list[Inputs]]:
        """Yield lookups of each row in which the two sides' tables differ."""
        lookups = [[*filter(_reads_table, nodes_within(g))] for g in (self._old, self._new)]
        wanted = {
            node.inputs[LOOKUPS[node.op][1]]: _differing_rows(node, theirs, len(ours) == 1)
            for ours, theirs in (lookups, lookups[::-1])
            for node in ours
        }
        if not self._ids or not any(each.size for each in wanted.values()):
            return
        width = max((_table(n).size or 0) // _row_count(n) for side in lookups for n in side)
        found = [*map(np.union1d, traced(self._old, wanted), traced(self._new, wanted))]
        for place in (n for n in self._ids if found[n].size):
            first, ids = self._first[place], found[place]
            ids = ids[(ids >= 0) & (ids < (self._rows[place] or 0))]
            # Special tokens lie at the ends, so those come first in case there are too many.
            ids = ids[np.argsort(-np.abs(np.arange(ids.size) - ids.size / 2))]
            ids, shape = ids[: _TABLE_ELEMENTS // max(width, 1)], first.shape
            if shape and len(self._first) == 1 and all(map(_takes_any_count, self._nodes)):
                shape = (*[1] * (len(shape) - 1), max(min(ids.size, _TABLE_BATCH // width), 1))
            size = int(np.prod(shape))
            count = min(-(-ids.size // size), _MOST_TABLE_TRIALS)
            batches = np.resize(ids, (count, *shape))
            trials = [self._with([place], {place: each}.__getitem__) for each in batches]
            step = max(_TABLE_BATCH // (size * max(width, 1)), 1)
            yield from (trials[start : start + step] for start in range(0, count, step))

    def _with(self, places: Sequence[int], numbers: Callable[[int], Array]) -> Inputs:
        inputs = list(self._first)
        for place in places:
            dtype = inputs[place].dtype
            # The most negative integer is left out: divided by -1, it aborts the interpreter.
            high = float(np.finfo(dtype).max) if dtype.kind == "f" else np.iinfo(dtype).max
            high = min(high, 2**62) if dtype.kind != "f" else high
            low = 0 if dtype.kind == "u" else -high - (place in self._quantized)
            inputs[place] = np.asarray(np.clip(np.asarray(numbers(place), float), low, high), dtype)
        return inputs


def _compared(node: Node) -> Array:
    constants = node.inputs if node.op in COMPARISONS else ()
    return np.concatenate([np.zeros(0), *map(numbers_in, constants)])


def _has_fill(nodes: Sequence[Node]) -> bool:
    """Whether a mask pushes scores out of a softmax. Its fill stands for an infinity that no score
    comes near, and the ways to apply it agree only then."""
    ops = {node.op for node in nodes}
    if ops.isdisjoint(("LOG_SOFTMAX", "SOFTMAX")) and ("EXP" not in ops or ops <= _NO_SUMS):
        return False
    floats = {v for node in nodes for v in node.inputs if v.dtype.is_float and v.is_const}
    numbers = np.concatenate([[0], *map(numbers_in, floats)])
    is_infinite = any(np.isinf(np.asarray(each.const)).any() for each in floats)
    return is_infinite or numbers.min() <= -_SMALLEST_FILL or numbers.max() >= _OFFSET


def _table(node: Node) -> Value:
    table = node.inputs[LOOKUPS[node.op][0]]
    return table.producer.inputs[0] if table.producer and table.made_by("DEQUANTIZE") else table


def _reads_table(node: Node) -> bool:
    return node.op in LOOKUPS and _table(node).buffer is not None and bool(_table(node).size)


def _row_count(node: Node) -> int:
    shape = _table(node).shape or (1,)
    return shape[int(node.option("axis")) % len(shape)]


def _differing_rows(node: Node, others: Sequence[Node], is_alone: bool) -> Array:
    """Return all rows, unless the other side has the same table, or one to compare it with."""
    table, count = _table(node), _row_count(node)
    similar = [v for v in map(_table, others) if (v.dtype, v.shape) == (table.dtype, table.shape)]
    if any(v.buffer is table.buffer and scheme(v) == scheme(table) for v in similar):
        return np.zeros(0)
    if any(content(each) == content(table) for each in similar):
        return np.zeros(0)
    if is_alone and len(similar) == 1 and scheme(similar[0]) == scheme(table):
        ours, theirs = table.array, similar[0].array
        if ours is not None and theirs is not None and ours.ndim:
            differs = np.moveaxis(ours != theirs, node.option("axis"), 0)
            return np.flatnonzero(differs.reshape(count, -1).any(1))
    return np.arange(count)


def _takes_any_count(node: Node) -> bool:
    """Whether it treats each looked-up row alike, so that one trial can hold them all."""
    if node.op in LOOKUPS:
        return node.op in _BY_ROW and _reads_table(node) and not node.option("batch_dims")
    constants = [v for v in node.inputs if v.buffer is not None and node.op in ELEMENTWISE]
    is_alike = all(v.size == 1 or (v.rank == 1 and v.dtype.is_float) for v in constants)
    return node.op in _BY_ROW and is_alike
