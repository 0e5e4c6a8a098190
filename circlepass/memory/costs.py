"""What the strips of a stage cost: bytes at the peak, bytes for good, and added work.

These are estimates, quick enough for a search. A chosen plan is then worked out in full.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from circlepass.analysis.work import elements as usual_elements
from circlepass.analysis.work import products
from circlepass.ir import Array, Node, Value
from circlepass.memory.stages import Passage, Stage
from circlepass.memory.strips import Rows, Strips
from circlepass.ops import LAYERS, VIEWS
from circlepass.targets.micro.builds import ALIGNMENT, WHEEL, data_bytes, dims, elements
from circlepass.targets.micro.in_place import IN_PLACE
from circlepass.targets.micro.persistent import persistent_bytes, prepared_bytes, tensor_record

MOST_STRIPS = 32
_CALL = 500
"""The work of calling a kernel, in multiply-adds. Copying a byte counts as one."""
_TENSOR = tensor_record(WHEEL)
_COPIES = {
    op: persistent_bytes(Node(op, [], []), WHEEL) + _TENSOR
    for op in ("CONCATENATION", "PAD", "SLICE")
}


class Price(NamedTuple):
    """What strips add to a model."""

    bytes: int = 0
    """In the arena's persistent part."""
    products: int = 0
    work: int = 0
    """The products, the copies and the calls together."""

    def plus(self, other: Price) -> Price:
        return Price(self[0] + other[0], self[1] + other[1], self[2] + other[2])


class Division(NamedTuple):
    """One way to cut a stage."""

    strips: Strips
    borders: tuple[int, ...]
    peak: int
    price: Price


def multiply_adds(node: Node) -> int:
    """The multiplications of a layer, with 1 for a dynamic size as on a microcontroller."""
    count = products(node)
    return count and count * elements(node.output) // max(usual_elements(node.output), 1)


def is_view(stage: Stage, value: Value) -> bool:
    """Whether a run of rows of `value` can stay where it lies in the whole."""
    is_outermost = prod(dims(value)[: stage.axes[value]]) == 1
    return is_outermost and _row_bytes(stage, value) % ALIGNMENT == 0


def _row_bytes(stage: Stage, value: Value) -> int:
    return data_bytes(value) // stage.rows(value)


def divisions(strips: Strips, held: int, scratch: Mapping[Node, int]) -> Iterator[Division]:
    """For each number of strips that lowers the peak, the borders that give the lowest.

    `held` is the bytes of the tensors that are alive when the stage begins.
    """
    if strips.last_border < 2:
        return
    estimate = _Estimate(strips, held, scratch)
    peaks, ends = estimate.peaks(), np.arange(strips.last_border + 1)
    best, choices, lowest = peaks[0], [], np.inf
    for _ in range(min(strips.last_border, MOST_STRIPS) - 1):
        table = np.maximum(best[:, None], peaks)
        choices.append(table.argmin(0))
        best = table[choices[-1], ends]
        if lowest <= estimate.floor or not np.isfinite(best[-1]):
            return
        if best[-1] >= lowest:
            continue
        lowest, borders = max(best[-1], estimate.floor), [strips.last_border]
        for each in reversed(choices):
            borders.append(int(each[borders[-1]]))
        borders = [0, *borders[::-1]]
        yield Division(strips, (*borders,), int(lowest), estimate.price(borders))


class _Estimate:
    """Each figure of the strip from border `a` to `b` is a term of `a` plus a term of `b`."""

    def __init__(self, strips: Strips, held: int, scratch: Mapping[Node, int]) -> None:
        self._strips, self._stage, self._held = strips, strips.stage, held
        steps, borders = len(strips.passages), strips.last_border + 1
        self._live = np.zeros((2, steps, borders))
        self._price = np.zeros((2, len(Price._fields), borders))
        self._ends = np.full(borders, -1)
        """A strip that starts at a border has to end after this one, or some operator is idle."""
        self._last = {
            each.node.inputs[place]: step
            for step, each in enumerate(strips.passages)
            for place in each.sources
        }
        self._whole = np.zeros(len(Price._fields))
        for value in self._stage.axes:
            if value.producer not in self._stage.nodes:
                self._add_operand(value)
        for step, (passage, wanted) in enumerate(
            zip(strips.passages, strips.computed, strict=True)
        ):
            self._add_operator(step, passage, wanted, scratch.get(passage.node, 0))
        # Results that are no views are copied at the end, beside their strips.
        joined = [(2 - is_view(self._stage, v)) * data_bytes(v) for v in self._stage.results]
        spent = [
            v for v in self._stage.axes if v.producer not in self._stage.nodes and self._is_spent(v)
        ]
        self.floor = held - sum(map(data_bytes, spent)) + sum(joined)

    def peaks(self) -> Array:
        starts, stops = self._live
        table: Array = self._held + (starts[:, :, None] + stops[:, None, :]).max(0)
        is_possible = np.arange(len(self._ends)) > self._ends[:, None]
        return np.where(is_possible, table, np.inf)

    def price(self, borders: list[int]) -> Price:
        starts, stops = self._price
        total = starts[:, borders[:-1]].sum(1) + stops[:, borders[1:]].sum(1) - self._whole
        return Price(*np.maximum(total, 0).astype(int).tolist())

    def _is_spent(self, operand: Value) -> bool:
        """Whether nothing needs it after the stage, and nothing in the stage needs it whole."""
        cut = [p.node.inputs[n] for p in self._stage.passages for n in p.sources].count(operand)
        first = self._stage.passages[0].node.position
        reads = sum(n.inputs.count(operand) for n in operand.users if n.position >= first)
        return not operand.is_visible and reads == cut

    def _hold(self, steps: slice, value: Value, starts: Array | int, stops: Array | int) -> None:
        """Count the rows from `starts[a]` to `stops[b]` as alive during those steps."""
        size = _row_bytes(self._stage, value)
        self._live[0, steps] -= starts * size
        self._live[1, steps] += stops * size

    def _pay(
        self, rows: Rows, for_each_row: Price, once: Price, where: Array | bool = True
    ) -> None:
        self._price[0] += np.outer(once, np.broadcast_to(where, rows.starts.shape))
        self._price[0] -= np.outer(for_each_row, rows.starts)
        self._price[1] += np.outer(for_each_row, rows.stops)

    def _pay_copy(self, op: str, value: Value, rows: Rows, where: Array | bool = True) -> None:
        self._pay(
            rows, Price(work=_row_bytes(self._stage, value)), Price(_COPIES[op], 0, _CALL), where
        )

    def _require(self, rows: Rows) -> None:
        ends = np.searchsorted(rows.stops, rows.starts, "right") - 1
        self._ends = np.maximum(self._ends, np.maximum(ends, np.arange(len(ends))))

    def _add_operand(self, value: Value) -> None:
        needed, last = self._strips.needed[value], self._last[value]
        if not is_view(self._stage, value):
            readers = enumerate(self._strips.passages)
            first = next(step for step, each in readers if value in each.node.inputs)
            self._hold(slice(first, last + 1), value, *needed)
        elif self._is_spent(value):
            later = np.append(needed.starts[:-1], self._stage.rows(value))
            self._hold(slice(last + 1), value, needed.starts, 0)
            self._hold(slice(last + 1, None), value, 0, -later)

    def _add_operator(self, step: int, passage: Passage, wanted: Rows, scratch: int) -> None:
        node, strips, now = passage.node, self._strips, slice(step, step + 1)
        read, given = Rows(*passage.reads(*wanted)), Rows(*passage.gives(*wanted))
        self._require(wanted)
        self._require(read)
        rows, count = self._stage.rows(node.output), multiply_adds(node)
        for_each_row = Price(0, count // rows, (count or elements(node.output)) // rows)
        cut = [each for place in passage.sources if (each := node.inputs[place]).buffer]
        own = persistent_bytes(node, WHEEL) + _TENSOR * (len(node.outputs) + len(cut))
        # A layer that is cut along its channels has its multipliers only once.
        tables = sum(prepared_bytes(node, WHEEL)) if cut and node.op in LAYERS else 0
        once = Price(own - tables, 0, _CALL)
        self._pay(given, for_each_row, once)
        self._whole += np.multiply(for_each_row, rows) + once
        if passage.factor > 1:
            self._live[:, step] += np.multiply([-given.starts, given.stops], scratch // rows)
        else:
            self._live[0, step] += scratch
        operands = [each for place in passage.sources if not (each := node.inputs[place]).buffer]
        for value in operands:
            is_inner = value.producer in self._stage.nodes
            needed = strips.needed[value]
            if not is_inner or not np.array_equal(read, needed):
                self._pay_copy("SLICE", value, read)
                self._price[0, 0] += _TENSOR * (not is_inner)
            if passage.is_padded:
                self._pay_copy("PAD", value, read)
                self._add_padding(step, value, Rows(*passage.under(*wanted)), read, node)
        overwrites = node.op in IN_PLACE or node.op in VIEWS
        if not (overwrites and any(self._can_overwrite(step, v, node.output) for v in operands)):
            for value in node.outputs:
                self._hold(now, value, *given)
        for value in node.outputs:
            if value in strips.needed:
                self._add_result(step, value, wanted, given)

    def _add_padding(self, step: int, value: Value, under: Rows, read: Rows, node: Node) -> None:
        """The padded copy lives beside the strip, and then beside the convolution's result."""
        now = slice(step, step + 1)
        wider = 1 + (node.inputs[1].dims[2] - 1) / dims(value)[2]
        self._hold(now, value, under.starts * wider, under.stops * wider)
        if self._last[value] == step and value not in self._stage.results:
            gone = min(1, data_bytes(node.output) / data_bytes(value))
            self._hold(now, value, -read.starts * gone, -read.stops * gone)

    def _can_overwrite(self, step: int, operand: Value, result: Value) -> bool:
        is_inner = operand.producer in self._stage.nodes and operand not in self._stage.results
        is_free = is_inner or not is_view(self._stage, operand)
        return is_free and self._last[operand] == step and data_bytes(operand) == data_bytes(result)

    def _add_result(self, step: int, value: Value, wanted: Rows, given: Rows) -> None:
        strips, needed = self._strips, self._strips.needed[value]
        last = self._last.get(value, step)
        self._hold(slice(step + 1, last + 1), value, *needed)
        is_trimmed = not np.array_equal(given, wanted)
        halo = np.maximum(needed.stops - needed.starts, 0) * strips.style.hands_on_halos
        halo[[0, -1]] = 0
        if halo.any():
            self._hold(slice(step + 1), value, -halo, 0)
            self._hold(slice(last + 1, None), value, 0, halo)
            self._pay_copy("SLICE", value, Rows(-halo, 0 * halo), halo > 0)
            self._pay_copy("CONCATENATION", value, needed, halo > 0)
        if is_trimmed:
            self._pay_copy("SLICE", value, wanted)
        if value in self._stage.results:
            share = strips.share(value)
            self._require(share)
            self._hold(slice(step + 1), value, -share.starts, 0)
            self._hold(slice(step + 1, None), value, 0, share.stops)
            self._pay(share, Price(work=_row_bytes(self._stage, value)), Price())
            self._whole[0] -= _COPIES["CONCATENATION"]
            if not np.array_equal(share, needed):
                self._pay_copy("SLICE", value, share)
