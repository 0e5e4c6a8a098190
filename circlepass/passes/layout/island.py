"""A set of operators that changes layout as one, and what that does to the movers around it."""

from __future__ import annotations

import math
from typing import NamedTuple

from circlepass.analysis.axes import MOVERS, inverse, permutation
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import Node, Value
from circlepass.ir.model import execution_order
from circlepass.ops import ShapeError, data_inputs
from circlepass.passes.layout.layouts import NewLayout, Reshaped, Transposed, stored
from circlepass.passes.layout.rebuilding import fits, moved_constant, rebuild
from circlepass.rewrite import Patch

MANY_USERS = 16
"""The users of a value with more than this are not looked at one by one."""

_BROADCAST_RANK = 4
"""Every runtime broadcasts up to this rank."""


class MoverCost(NamedTuple):
    operators: float = 0
    copied: int = 0


_IMPOSSIBLE = MoverCost(math.inf)


def layout_across(mover: Node, inner: Value) -> NewLayout | None:
    """The layout that lies beyond `mover`, seen from its input or its result `inner`."""
    outer = mover.output if inner is mover.inputs[0] else mover.inputs[0]
    if inner.rank is None or outer.rank is None or inner.quantization != outer.quantization:
        return None
    if mover.op == "RESHAPE":
        is_low = outer.rank <= max(_BROADCAST_RANK, inner.rank)
        return Reshaped(mover, inner, outer) if is_low else None
    axes = permutation(mover)
    return Transposed(axes if outer is mover.output else inverse(axes)) if axes else None


class LayoutIsland:
    def __init__(self, op: Patch, layout: NewLayout, absorbs: bool = True) -> None:
        """With `absorbs`, the movers below the island cancel or merge with the way back."""
        self._op, self._layout, self._absorbs = op, layout, absorbs
        self.members: dict[Node, None] = {}
        self._costs: dict[Value, MoverCost] = {}
        self._equivalents: dict[Value, Value] = {}

    def add(self, node: Node) -> MoverCost:
        """Take in `node` if it can move. Return what moving the whole island would then add."""
        context = self._op.context
        if node.is_custom or not fits(node, self._layout) or context.target.unsupported(node):
            return _IMPOSSIBLE
        self.members[node] = None
        for value in (*data_inputs(node), *node.outputs):
            is_inside = value.producer in self.members
            self._costs[value] = self._exit_cost(value) if is_inside else self._entry_cost(value)
        return MoverCost(*map(sum, zip(*self._costs.values(), strict=True)))

    def move(self) -> None:
        """Fill the patch, or leave it empty where the island cannot move after all."""
        op = self._op
        try:
            for node in execution_order(self.members):
                op.take_activation(node)
                op.stop_at(*(each for each in node.inputs if each.producer not in self.members))
                equivalents = rebuild(op, node, self._layout, self._equivalent)
                for value, moved in zip(node.outputs, equivalents, strict=True):
                    self._equivalents[value] = moved
                    self._leave(value, moved)
        except ShapeError:
            op.replacements.clear()
        op.boundary -= self._bypassed()
        read = {value for node in op.nodes for value in node.inputs} | self._costs.keys()
        made = {value for node in self.members for value in node.outputs}
        if any(value in read for value in op.replacements if value not in made) or any(
            not made.isdisjoint(node.inputs) for node in op.nodes
        ):
            op.replacements.clear()  # Movers lead from the island straight back into it.

    def _bypassed(self) -> set[Value]:
        """The results of the movers above, which belong to the patch's region."""
        read = {value for node in self._op.nodes for value in node.inputs}
        return {v for v in self._equivalents if v not in read and v.made_by(*MOVERS)}

    def _is_read_outside(self, value: Value, but: list[Node]) -> bool:
        if value.is_visible or len(value.users) > MANY_USERS:
            return True
        return any(user not in self.members and user not in but for user in value.users)

    def _is_link(self, value: Value, node: Node) -> bool:
        """Whether `node`, next to `value`, is a mover that cancels or merges."""
        if node.op not in MOVERS or node.inputs[0].quantization != node.output.quantization:
            return False
        return self._layout.merges_with(node) or self._cancels(value, node)

    def _cancels(self, value: Value, link: Node) -> bool:
        other = link.inputs[0] if value is link.output else link.output
        return self._layout.is_equivalent(value, other, link)

    def _link_above(self, value: Value) -> Node | None:
        node, layout = value.producer, self._layout
        if node is None or self._is_link(value, node):
            return node
        # A RESHAPE can as well give another shape, where only axes of size 1 move.
        is_view = node.op == "RESHAPE" and node.inputs[0].quantization == value.quantization
        stays = is_view and layout.can_move(value) and not layout.copied(value)
        is_needed = stays and isinstance(layout, Transposed) and not layout.is_unchanged(value)
        return node if is_needed and can_reshape_to(layout.shape_of(value)) else None

    def _links_below(self, value: Value) -> list[Node]:
        users = value.users if self._absorbs and len(value.users) <= MANY_USERS else ()
        return [user for user in users if user.inputs[0] is value and self._is_link(value, user)]

    def _movers(self, value: Value, added: int, removed: int) -> MoverCost:
        if added and not self._layout.can_move(value):
            return _IMPOSSIBLE
        return MoverCost(added - removed, (added - removed) * self._layout.copied(value))

    def _entry_cost(self, value: Value) -> MoverCost:
        link, is_shared = self._link_above(value), self._is_read_outside(value, [])
        if link and self._cancels(value, link):
            return self._movers(value, 0, not is_shared)
        if self._layout.is_unchanged(value):
            return MoverCost()
        if stored(value):
            return MoverCost(value.producer is not None and is_shared)  # One more DEQUANTIZE.
        return self._movers(value, 1, link is not None and not is_shared)

    def _exit_cost(self, value: Value) -> MoverCost:
        links = self._links_below(value)
        cancelled = sum(self._cancels(value, link) for link in links)
        return self._movers(value, self._is_read_outside(value, links), cancelled)

    def _equivalent(self, value: Value) -> Value:
        if value not in self._equivalents:
            op, layout, link = self._op, self._layout, self._link_above(value)
            if link and self._cancels(value, link):
                self._equivalents[value] = link.inputs[0]
            elif layout.is_unchanged(value):
                return value
            elif stored(value):
                self._equivalents[value] = moved_constant(op, value, layout)
            else:
                self._equivalents[value] = layout.enter(op, value, link)
            op.stop_at(*(link.inputs if link else ()))
        return self._equivalents[value]

    def _leave(self, value: Value, moved: Value) -> None:
        op, links = self._op, self._links_below(value)
        for link in links:
            op.stop_at(*link.inputs[1:])
            is_back = self._cancels(value, link)
            op.replace(
                link.output, moved if is_back else self._layout.leave(op, moved, value, link)
            )
        if self._is_read_outside(value, links):
            op.replace(value, self._layout.leave(op, moved, value))
