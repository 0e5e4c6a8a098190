"""Which tensors can lie in the same bytes: a view in its source, a result over its operand."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from typing import NamedTuple, TypeAlias

from circlepass.ir import Node, Shape, Value
from circlepass.ops import VIEWS, axis_cuts, data, worked_axes
from circlepass.passes.slice.selections import SLICES
from circlepass.targets.micro.builds import ALIGNMENT, width
from circlepass.targets.micro.greedy import Block
from circlepass.targets.micro.in_place import IN_PLACE

_LARGEST_GROUP = 256
"""Joining two groups takes time for each pair of their tensors."""

Group: TypeAlias = dict[Value, int]
"""Tensors that are placed together, each with its distance from the group's start."""


class Overlay(NamedTuple):
    """`node` can run with `part` lying `offset` bytes into `whole`."""

    node: Node
    whole: Value
    part: Value
    offset: int = 0


def overlays(node: Node, shapes: Mapping[Value, Shape]) -> Iterator[Overlay]:
    if node.op in IN_PLACE:
        result = node.output
        for operand in dict.fromkeys(filter(None, node.inputs)):
            if (shapes[operand], width(operand)) == (shapes[result], width(result)):
                yield Overlay(node, operand, result)
        return
    for each in _views(node, shapes):
        is_copy = each.whole.quantization == each.part.quantization
        # The kernels of some boards need their operands aligned.
        if is_copy and each.whole.dtype is each.part.dtype and each.offset % ALIGNMENT == 0:
            yield each


def _views(node: Node, shapes: Mapping[Value, Shape]) -> Iterator[Overlay]:
    source = data(node)
    if node.op in VIEWS:
        yield Overlay(node, source, node.output)
    elif node.op in SLICES:
        if (start := _start_of_run(node, shapes[source])) is not None:
            yield Overlay(node, source, node.output, start * width(source))
    elif node.op in ("CONCATENATION", "SPLIT", "SPLIT_V") and not node.activation:
        is_join, axes = node.op == "CONCATENATION", worked_axes(node)
        whole, parts = (node.output, node.inputs) if is_join else (source, node.outputs)
        if axes and prod(shapes[whole][: axes[0]]) == 1:
            offset = 0
            for part in parts:
                yield Overlay(node, whole, part, offset)
                offset += prod(shapes[part]) * width(part)


def _start_of_run(node: Node, shape: Shape) -> int | None:
    """The first element that a slice keeps, if it keeps one unbroken run."""
    cuts = axis_cuts(node) or []
    kept = [range(shape[e.axis])[e.cut] for e in cuts if e.axis is not None and e.cut]
    if len(kept) != len(shape) or not all(each and each.step > 0 for each in kept):
        return None
    first, last = (
        sum(each[end] * prod(shape[axis + 1 :]) for axis, each in enumerate(kept))
        for end in (0, -1)
    )
    return first if last - first + 1 == prod(map(len, kept)) else None


class Sharing:
    """Takes up overlays, as long as no operator then writes over bytes that are still needed."""

    def __init__(self, blocks: Mapping[Value, Block], wanted: Iterable[Overlay]) -> None:
        self._blocks = blocks
        self._groups: dict[Value, Group] = {value: {value: 0} for value in blocks}
        self._taken: dict[Node, list[Overlay]] = {}
        for each in sorted(wanted, key=lambda each: -blocks[each.part].size):
            self._offer(each)

    @property
    def groups(self) -> list[Group]:
        return [*{id(group): group for group in self._groups.values()}.values()]

    def _offer(self, overlay: Overlay) -> None:
        node, whole, part, offset = overlay
        outer, inner = self._groups[whole], self._groups[part]
        shift = outer[whole] + offset - inner[part]
        if (outer is inner and shift) or len(outer) + len(inner) > _LARGEST_GROUP:
            return
        merged = outer | {value: at + shift for value, at in inner.items()}
        # A group that outgrew its largest tensor would creep through the arena.
        if self._extent(merged) > max(self._extent(outer), self._extent(inner)):
            return
        self._taken.setdefault(node, []).append(overlay)
        pairs = ((a, b) for a in inner for b in outer if a is not b)
        if any(self._harms(a, b, merged) or self._harms(b, a, merged) for a, b in pairs):
            self._taken[node].pop()
            return
        low = min(merged.values())
        merged = {value: at - low for value, at in merged.items()}
        self._groups.update(dict.fromkeys(merged, merged))

    def _extent(self, group: Group) -> int:
        return max(at + self._blocks[v].size for v, at in group.items()) - min(group.values())

    def _harms(self, written: Value, other: Value, group: Group) -> bool:
        """Whether computing one tensor changes bytes of another, which is alive then."""
        new, old = self._blocks[written], self._blocks[other]
        if not old.first <= new.first <= old.last:
            return False
        start = max(group[written], group[other])
        stop = min(group[written] + new.size, group[other] + old.size)
        node = written.producer
        taken = self._taken.get(node, ()) if node else ()
        if node and node.op in IN_PLACE:
            is_spent = old.last == new.first and not other.is_output
            return start < stop and not (is_spent and any(e.whole is other for e in taken))
        # What a view finds in its place already stays as it is.
        for each in sorted(taken, key=lambda each: each.offset):
            if written in (each.whole, each.part):
                first = group[written] + each.offset * (written is each.whole)
                if first <= start:
                    start = max(start, first + self._blocks[each.part].size)
        return start < stop
