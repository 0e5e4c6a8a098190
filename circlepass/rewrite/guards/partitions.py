"""Which operators a delegate takes, before and after a patch.

The delegate and the CPU take turns, each running all that is ready. The delegate then keeps only
the turn with the most operators, and the earlier of two that are as large.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count
from typing import NamedTuple

from circlepass.ir import Model, Node, Value
from circlepass.ir.wiring import Wiring
from circlepass.ops import EVALUABLE
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region
from circlepass.rewrite.shape_views import at_declared_sizes
from circlepass.targets.gpu.delegate import Delegate, Kernels
from circlepass.targets.target import Target


class _Place(NamedTuple):
    turn: int
    is_accepted: bool
    is_fixed: bool
    """The node depends on constants alone, so folding will remove it."""


_CONSTANT = _Place(-1, False, True)
"""The place of a node that gives a constant or is about to be folded. It holds up no other."""


_SHIFT_TRIES = 8
"""At this many turns below a patch, the search asks whether the rest of the graph moves as one."""


class _Shift(NamedTuple):
    """All turns from `start` on come `step` later. The turns that this skips are empty."""

    start: int = 0
    step: int = 0

    def of(self, place: _Place | None) -> _Place | None:
        is_moved = place and self.step and place.turn >= self.start
        return place._replace(turn=place.turn + self.step) if place and is_moved else place

    def origin(self, turn: int) -> int | None:
        if turn >= self.start + self.step:
            return turn - self.step
        return turn if turn < self.start else None

    @property
    def gap(self) -> slice:
        """What the new turns replace, in a list of turns."""
        return slice(self.start + min(self.step, 0), self.start)


@dataclass
class _Turn:
    """One turn. Nodes refer to it, so that it can be renumbered without a visit to each."""

    number: int
    nodes: dict[Node, None] = field(default_factory=dict)


class Inside(Wiring):
    """A graph as the delegate sees it: what the CPU reads is an output, with no other reader."""

    def __init__(self, whole: Wiring, is_delegated: Callable[[Node], bool]) -> None:
        vars(self).update(vars(whole))
        self._whole, self._is_delegated = whole, is_delegated

    def readers(self, value: Value) -> list[Node]:
        return [*filter(self._is_delegated, self._whole.readers(value))]

    def is_output(self, value: Value) -> bool:
        if value.producer is None or not self._is_delegated(value.producer):
            return False
        readers = self._whole.readers(value)
        return self._whole.is_output(value) or not all(map(self._is_delegated, readers))


@dataclass
class Move:
    """What a patch does to the nodes that it touches, and to any that change sides."""

    old_view: Inside
    new_view: Inside
    before: list[Node] = field(default_factory=list)
    after: list[Node] = field(default_factory=list)
    """The delegated nodes, before and after the patch."""
    waiting: list[Node] = field(default_factory=list)
    """The new nodes that it accepts, in partitions that it does not take."""
    from_cpu: list[Node] = field(default_factory=list)
    to_cpu: list[Node] = field(default_factory=list)
    """A removed node leaves its side, and a new one comes to its side."""
    loses_delegated: bool = False
    """Whether a delegated node is removed, or comes to the CPU."""


class Partitions:
    """A delegate's partitions, updated with each patch at the cost of only what it changes."""

    def __init__(self, context: Context, runtime: Delegate) -> None:
        self._context, self.runtime = context, runtime
        self._places: dict[Node, tuple[_Turn, _Place]] = {}
        self._turns: list[_Turn] = []
        self._sizes: list[int] = []
        """How many accepted nodes each turn has."""
        self._shift = _Shift()
        self._by_position: list[tuple[int, int, Node]] = []
        self._numbers = count()
        self._proposed: dict[Node, _Place | None] = {}
        self._fails: defaultdict[Kernels, dict[Node, str | None]] = defaultdict(dict)
        nodes, wiring = context.graph.nodes, Wiring()
        with at_declared_sizes(nodes):
            accepted = [not runtime.unsupported(node) for node in nodes]
        self._cpu_begins = self._proposed_begins = not accepted[0] or _gives_constant(nodes[0])
        for node, is_accepted in zip(nodes, accepted, strict=True):
            self._queue(node)
            self._put(node, self._place(node, is_accepted, self._cpu_begins, wiring, {}))
        self._taken = _largest(self._sizes)

    @staticmethod
    def of(context: Context, runtime: Delegate) -> Partitions:
        known: Partitions | None = context.memory.get(runtime)
        if known is None or not known._catches_up():
            known = context.memory[runtime] = Partitions(context, runtime)
        return known

    def place_of(self, node: Node) -> _Place | None:
        if node not in self._places:
            return None
        turn, place = self._places[node]
        return place if turn.number == place.turn else _Place(turn.number, *place[1:])

    def _members(self, turn: int | None) -> dict[Node, None]:
        """The accepted nodes of a turn."""
        is_filled = turn is not None and turn < len(self._sizes) and self._sizes[turn]
        return self._turns[turn].nodes if turn is not None and is_filled else {}

    @property
    def count_on_cpu(self) -> int:
        places = map(self.place_of, self._places)
        return sum(each is not _CONSTANT and not _side(each, self._taken)[0] for each in places)

    def takes_most(self, inside_calls: Iterable[Node]) -> bool:
        """Whether it has most of the operators, or of their estimated time."""
        taken = self._members(self._taken)
        left = [node for node in self._places if _side(self.place_of(node), self._taken)[1]]
        left += inside_calls
        time = self.runtime.cost.total
        return len(taken) > len(left) or time(taken) > time(left)

    def can_run(self, backend: Kernels) -> bool:
        return self.failure(backend) is None

    def failure(self, backend: Kernels) -> str | None:
        """The first form that is delegated today and is sure to fail there."""
        fails = self._fails[backend]
        for node in self._members(self._taken):
            if node not in fails:
                with at_declared_sizes([node]):
                    fails[node] = next(iter(backend.failures.of(node)), None)
            if (form := fails[node]) is not None:
                return f"{node.kind} {form}".strip()
        return None

    def after(self, region: Region, near: Iterable[Node], folding: Collection[Node]) -> Move:
        """`near` are the nodes that stay, and whose form the patch may change."""
        changes = self._proposed = self._changes(region, near, folding)
        shift, sizes = self._shift, [*self._sizes]
        for old in map(self.place_of, changes):
            if old and old.is_accepted:
                sizes[old.turn] -= 1
        sizes[shift.gap] = [0] * shift.step
        for new in changes.values():
            if new and new.is_accepted:
                sizes += [0] * (new.turn + 1 - len(sizes))
                sizes[new.turn] += 1
        taken = _largest(sizes)

        def new_place(node: Node) -> _Place | None:
            return changes[node] if node in changes else shift.of(self.place_of(node))

        move = Move(
            Inside(Wiring(), lambda node: _side(self.place_of(node), self._taken)[0]),
            Inside(region.wiring, lambda node: _side(new_place(node), taken)[0]),
        )
        origin = shift.origin(taken)
        others = {} if origin == self._taken else self._members(origin) | self._members(self._taken)
        for node in changes | others:
            old, new = self.place_of(node), new_place(node)
            was, was_on_cpu = _side(old, self._taken)
            will_be, will_be_on_cpu = _side(new, taken)
            if was:
                move.before.append(node)
            if will_be:
                move.after.append(node)
            elif new and new.is_accepted and not old:
                move.waiting.append(node)
            if was_on_cpu != will_be_on_cpu:
                (move.from_cpu if was_on_cpu else move.to_cpu).append(node)
            move.loses_delegated |= was and not will_be
        return move

    def _changes(
        self, region: Region, near: Iterable[Node], folding: Collection[Node]
    ) -> dict[Node, _Place | None]:
        wiring = region.wiring
        changes: dict[Node, _Place | None] = dict.fromkeys(dying_nodes(region))
        judged = {
            node: not self.runtime.unsupported(wiring.wired(node), wiring)
            for node in (*region.new_nodes, *near)
            if node not in changes
        }
        first = self._first_after(region, changes)
        is_accepted = judged[first] if first in judged else self._places[first][1].is_accepted
        cpu_begins = self._proposed_begins = _gives_constant(first) or not is_accepted
        stale = (
            () if cpu_begins == self._cpu_begins else [n for n in self._places if n not in changes]
        )
        waiting = judged | dict.fromkeys(stale, True)
        # Producers come first in nearly all cases, so that few nodes are placed twice.
        pending = [self._entry(node) for node in waiting]
        heapify(pending)
        self._shift, tries = _Shift(), 0 if stale else _SHIFT_TRIES
        reached = max((entry[0] for entry in pending), default=0)
        while pending:
            if tries and pending[0][0] > reached:
                reached, tries = pending[0][0], tries - 1
                if shift := self._shift_from(reached, changes):
                    self._shift = shift
                    break
            del waiting[node := heappop(pending)[-1]]
            old = changes.get(node) or self.place_of(node)
            is_accepted = judged[node] if node in judged else bool(old and old.is_accepted)
            if node in folding:
                new = _CONSTANT
            else:
                new = self._place(node, is_accepted, cpu_begins, wiring, changes)
            if new != old or node in judged:
                changes[node] = new
            for reader in _readers(node, region) if new != old else ():
                if reader not in waiting and changes.get(reader, _CONSTANT) is not None:
                    waiting[reader] = True
                    heappush(pending, self._entry(reader))
        return changes

    def _entry(self, node: Node) -> tuple[int, int, int, Node]:
        if node not in self._places:
            return -2, -2, next(self._numbers), node
        return self._places[node][0].number, node.position, next(self._numbers), node

    def _shift_from(self, start: int, changes: dict[Node, _Place | None]) -> _Shift | None:
        """Each node waits for one in its own turn or in the turn before. So if the whole turn
        before `start` has moved to one place, and is still the last so far, the others follow."""
        pairs = [(self.place_of(node), new) for node, new in changes.items()]
        ends = {new.turn for old, new in pairs if old and new and old.turn == start - 1}
        if start < 2 or len(ends) != 1 or (end := ends.pop()) < 0 or (start - 1 - end) % 2:
            return None
        for old, new in pairs:
            if new and (new.turn > end or (old and old.is_fixed != new.is_fixed)):
                return None
        left = Counter(old.turn for old, _ in pairs if old)
        emptied = self._turns[min(end + 1, start - 1) : start]
        if end + 1 == start or any(left[turn.number] < len(turn.nodes) for turn in emptied):
            return None
        return _Shift(start, end + 1 - start)

    def _first_after(self, region: Region, gone: Collection[Node]) -> Node:
        """The node that runs first once the patch is applied. Its side takes the first turn."""
        queue, passed = self._by_position, []
        while queue and (queue[0][2].graph is None or queue[0][2] in gone):
            passed.append(heappop(queue))
        node = queue[0][2] if queue else region.patch.root
        for each in passed:
            if each[2].graph is not None:
                heappush(queue, each)
        last = max(each.position for each in region.nodes)
        if region.new_nodes and (node in gone or node.position > last):
            node = region.new_nodes[0]
        while sources := [each.producer for each in region.wiring.inputs(node) if each.producer]:
            node = sources[0]
        return node

    def _place(
        self,
        node: Node,
        is_accepted: bool,
        cpu_begins: bool,
        wiring: Wiring,
        changes: dict[Node, _Place | None],
    ) -> _Place:
        if _gives_constant(node):
            return _CONSTANT
        turn, is_fixed = 0, node.op in EVALUABLE
        for value in wiring.inputs(node):
            if source := value.producer:
                place = changes.get(source) or self.place_of(source) or _CONSTANT
                turn, is_fixed = max(turn, place.turn), is_fixed and place.is_fixed
            elif value and not value.is_const:
                is_fixed = False
        return _Place(turn + (turn + cpu_begins + (not is_accepted)) % 2, is_accepted, is_fixed)

    def _put(self, node: Node, place: _Place) -> None:
        while place.turn >= len(self._turns):
            self._turns.append(_Turn(len(self._turns)))
            self._sizes.append(0)
        turn = _Turn(place.turn) if place is _CONSTANT else self._turns[place.turn]
        self._places[node], turn.nodes[node] = (turn, place), None
        if place.is_accepted:
            self._sizes[place.turn] += 1

    def _take_out(self, node: Node) -> None:
        turn, place = self._places.pop(node)
        del turn.nodes[node]
        if place.is_accepted:
            self._sizes[turn.number] -= 1
        for fails in self._fails.values():
            fails.pop(node, None)

    def _queue(self, node: Node) -> None:
        heappush(self._by_position, (node.position, next(self._numbers), node))

    def _apply(self, changes: dict[Node, _Place | None], shift: _Shift) -> None:
        for node, place in changes.items():
            if node in self._places:
                self._take_out(node)
            elif place:
                self._queue(node)
        if shift.step:
            self._sizes[shift.gap] = [0] * shift.step
            self._turns[shift.gap] = [_Turn(0) for _ in range(shift.step)]
            for number, turn in enumerate(self._turns):
                turn.number = number
        for node, place in changes.items():
            if place:
                self._put(node, place)
        self._taken = _largest(self._sizes)

    def _catches_up(self) -> bool:
        """Take in the last patch if it was applied, and tell whether that explains the graph."""
        changes, self._proposed = self._proposed, {}
        if changes and all((n.graph is None) == (place is None) for n, place in changes.items()):
            self._cpu_begins = self._proposed_begins
            self._apply(changes, self._shift)
        return len(self._places) == len(self._context.graph)


def count_off_target(model: Model, target: Target) -> int:
    """How many operators the target does not support, or has outside its partition."""
    if not isinstance(target, Delegate):
        return sum(map(bool, map(target.for_model(model).unsupported, model.nodes())))
    contexts = (Context(model, graph, target) for graph in model.graphs if len(graph))
    return sum(Partitions(context, target).count_on_cpu for context in contexts)


def _largest(sizes: list[int]) -> int:
    return sizes.index(max(sizes)) if sizes else 0


def _side(place: _Place | None, taken: int) -> tuple[bool, bool]:
    """Whether a node is delegated, and whether it is work for the CPU."""
    if place is None:
        return False, False
    is_delegated = place.is_accepted and place.turn == taken
    return is_delegated, not (is_delegated or place.is_fixed)


def _gives_constant(node: Node) -> bool:
    return bool(node.outputs) and node.output.is_const


def _readers(node: Node, region: Region) -> list[Node]:
    """Return the readers of `node` after the patch."""
    olds = [old for old, new in region.patch.replacements.items() if new.producer is node]
    fresh = [each for each in region.new_nodes if any(v.producer is node for v in each.inputs)]
    return [*fresh, *(user for value in (*node.outputs, *olds) for user in value.users)]


def dying_nodes(region: Region) -> dict[Node, None]:
    """The nodes that the patch removes, and those above that only these needed."""
    gone = dict.fromkeys(node for node in region.nodes if node in region.wiring.removed)
    pending, read = [*gone], set(region.read)
    while pending:
        for node in (value.producer for value in pending.pop().inputs):
            if node is None or node in gone or not node.is_pure:
                continue
            if not any(
                each.is_visible or each in read or any(user not in gone for user in each.users)
                for each in node.outputs
            ):
                gone[node] = None
                pending.append(node)
    return gone
