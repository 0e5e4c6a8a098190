"""Walks up from the readers of a tensor, and finds the operators that may compute less."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

from circlepass.ir import Node, Value
from circlepass.ir.constants import is_unpacked
from circlepass.passes.slice.parts import Extent, Need, Part, SliceStep, sizes_of, together
from circlepass.passes.slice.selections import CUTS
from circlepass.passes.slice.steps import step_through
from circlepass.passes.slice.taking import taken
from circlepass.rewrite import Patch
from circlepass.rewrite.patch import Context

_MAX_STEPS = 256
"""The slices that a plan leaves at its top start the next one."""


class Planned(NamedTuple):
    node: Node
    need: Need
    """What is read of each of the node's results."""
    step: SliceStep | None
    """None if the node is no longer needed, like one that computes the sizes for a RESHAPE."""


def plan(context: Context, source: Value, part: Part) -> list[Planned]:
    """Plan a `source` of which only `part` is read. Each operator comes after all its readers,
    so any beginning of the list is a plan too."""
    needs: defaultdict[Value, list[Need]] = defaultdict(list, {source: [part]})
    heard = Counter({source: len(source.users)})
    found: list[Planned] = []
    pending = deque([source])
    while pending and len(found) < _MAX_STEPS:
        node = pending.popleft().producer
        if node is None or is_unpacked(node.output):
            continue
        if any(each.is_visible or heard[each] < len(each.users) for each in node.outputs):
            continue
        need = together(each for value in node.outputs for each in needs[value])
        step = step_through(context, node, need) if isinstance(need, Part) else None
        if step is None and not (need is Extent.NOTHING and node.is_pure):
            continue
        found.append(Planned(node, need, step))
        for value, own in zip(node.inputs, step.needs if step else (), strict=False):
            needs[value].append(own)
        for value in dict.fromkeys(node.inputs):
            heard[value] += 1
            if value.producer and all(heard[v] == len(v.users) for v in value.producer.outputs):
                pending.append(value)
    # A slice that nothing above makes use of is no better with another slice before it.
    nodes = {each.node for each in found}
    for node, _, step in reversed(found):
        if step and node.op in CUTS and not any(v.producer in nodes for v in node.inputs):
            nodes.discard(node)
    return [each for each in found if each.node in nodes]


class Narrowed:
    """The operators of a plan, built anew for just their parts."""

    def __init__(self, op: Patch, planned: Sequence[Planned], most_slices: int) -> None:
        self._op, self._most_slices = op, most_slices
        self._held: dict[Value, tuple[Part, Value]] = {}
        self._taken: dict[tuple[Value, Need], Value] = {}
        nodes = {each.node for each in planned}
        for node, need, step in reversed(planned):
            op.take_activation(node)
            op.stop_at(*(each for each in node.inputs if each.producer not in nodes))
            if step is not None and isinstance(need, Part):
                self._build(node, need, step)

    def _build(self, node: Node, part: Part, step: SliceStep) -> None:
        pairs = zip(node.inputs, step.needs, strict=True)
        inputs = [self.part_of(value, need) for value, need in pairs if need is not Extent.NOTHING]
        like = [
            Value(v.dtype, part.shape_in(sizes_of(self._op.context, v)), None, v.quantization)
            for v in node.outputs
        ]
        for old, new in zip(node.outputs, step.build(self._op, inputs, like), strict=True):
            self._held[old] = part, new

    def part_of(self, value: Value, need: Need) -> Value:
        if not isinstance(need, Part):
            return value
        if (value, need) not in self._taken:
            sizes, source, part = sizes_of(self._op.context, value), value, need
            if value in self._held:
                held, source = self._held[value]
                sizes, part = held.sizes_in(sizes), need.within(held)
            self._taken[value, need] = taken(self._op, source, sizes, part, self._most_slices)
        return self._taken[value, need]
