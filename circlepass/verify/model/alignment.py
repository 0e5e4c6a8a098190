"""Cuts two graphs into the parts that are the same and the regions that differ, and judges those.

The second graph is walked in order. A node that does what one of the first does, with the same
inputs, is merged with it. Any other result is merged with its likely counterpart once the region
between earlier merges and the two is shown to be right. If it is not, the region grows, until the
difference ends or reaches an output, a variable, or the scores of a choice.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from circlepass.ir import FLEX, DType, Graph, Node, Value
from circlepass.ir.change import Change
from circlepass.ir.constants import is_stored
from circlepass.ir.copying import Copier
from circlepass.ops import MOVEMENT, names
from circlepass.verify.model.observation import Counterparts, Observation
from circlepass.verify.regions.finding import Finding
from circlepass.verify.regions.identity import content, operation, scheme
from circlepass.verify.regions.judge import Judge

_CHOICES = names("ARG_MAX ARG_MIN TOPK_V2")
_KEEP_ORDER = "LOGISTIC", "LOG_SOFTMAX", "SOFTMAX"
_CONTROL_FLOW = names("IF WHILE")


class Parted(Exception):
    """The graphs compute different things."""


@dataclass
class Evidence:
    findings: list[Finding] = field(default_factory=list)
    inconclusive: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def requantizes(self) -> bool:
        return any(each.distances for each in self.findings)

    def add(self, other: Evidence) -> None:
        self.findings += other.findings
        self.inconclusive += other.inconclusive
        self.warnings += other.warnings


class _Trail(NamedTuple):
    """The failed attempts to merge above a value that is not merged."""

    misses: int = 0
    start: str | None = None
    """The first tensor that differs from its namesake."""


class Alignment:
    def __init__(
        self,
        judge: Judge,
        variables: Mapping[Hashable, int],
        observation: Observation | None = None,
        trusts_trial: bool = False,
        may_requantize: bool = False,
    ) -> None:
        """`variables` numbers the VAR_HANDLE operations of both models alike. With `trusts_trial`,
        what agrees in the observed trial and differs on other values draws only a warning."""
        self._judge, self._variables, self._trusts_trial = judge, variables, trusts_trial
        self._may_requantize = may_requantize
        self._observation = observation or Observation()
        self.evidence = Evidence()
        self.changes: list[Change] = []
        """The regions of this graph that were judged right."""
        self._merged: dict[Value, Value] = {}
        self._cuts: set[Value] = set()
        self._trails: dict[Value, _Trail] = {}
        self._content = cache(content)
        self._callees = cache(self._align_callees)

    def join(self, old: Graph, new: Graph) -> Evidence:
        """Align two graphs, or raise Parted. Both are consumed. Their ends match by position."""
        self._new = new
        self._index(old)
        nodes, outputs = new.nodes, [self._resolved(each) for each in old.outputs]
        self._outputs = dict(zip(new.outputs, outputs, strict=True))
        counterparts = Counterparts((v for n in old.nodes for v in n.outputs), self._observation)
        for ours, theirs in zip(old.inputs, new.inputs, strict=True):
            self._merge(ours, theirs)
        for node, role in self._roles(nodes):
            if not self._pair(node, self._turns.get(role)):
                self._try_cuts(node, counterparts)
        for ours, theirs in zip(outputs, new.outputs, strict=True):
            self._force(ours, theirs)
        if self._unpaired_effects:
            self.evidence.inconclusive.append("the models keep their state in different ways")
        return self.evidence

    def _index(self, old: Graph) -> None:
        """What the first graph computes twice is merged too, since the second may do it once."""
        self._nodes: defaultdict[Hashable, list[Node]] = defaultdict(list)
        self._turns: dict[Hashable, Node] = {}
        self._unpaired_effects = set(filter(_is_effect, old.nodes))
        for node, role in self._roles(old.nodes):
            self._turns[role] = node
            same = self._nodes[self._key(node)]
            if same and not node.subgraphs:
                for first, value in zip(same[0].outputs, node.outputs, strict=True):
                    self._merged[value] = first
                    old.redirect(value, first)
                if node.outputs:
                    old.remove(node)
            else:
                same.append(node)

    def _roles(self, nodes: Sequence[Node]) -> Iterator[tuple[Node, Hashable]]:
        """Each node, with the count of those of its kind that ran before it."""
        turns: Counter[Hashable] = Counter()
        self._writes: Counter[Value | None] = Counter()
        for node in nodes:
            handles = _handles(node)
            kind = node.op, *handles, *(v.rank for v in node.inputs if node.op in _CHOICES)
            turns[kind] += 1
            yield node, (kind, turns[kind])
            if _is_effect(node):
                self._writes.update(handles or (None,))

    def _key(self, node: Node) -> Hashable:
        what = operation(node)
        handles = _handles(node)
        return (
            self._variables.get(what, what),
            *(self._identity(each) for each in node.inputs),
            *((each.dtype, scheme(each)) for each in node.outputs),
            *(self._writes[each] for each in (*handles, None) if handles),
        )

    def _identity(self, value: Value) -> Hashable:
        is_data = value.buffer is not None or value.opaque or value.is_variable
        return self._content(value) if is_data else value

    def _pair(self, node: Node, in_turn: Node | None) -> bool:
        """Merge `node` with one of the first graph, if one does the same."""
        if in_turn is not None and node.op in _CHOICES:
            self._force_scores(in_turn.inputs[0], node.inputs[0])
        same = [] if _is_effect(node) else self._nodes.get(self._key(node), [])
        if not same and (_is_effect(node) or node.op in _CONTROL_FLOW):
            same = [in_turn] if in_turn is not None and self._takes_same(in_turn, node) else []
        for match in same:
            try:
                for pair in zip(match.subgraphs, node.subgraphs, strict=True):
                    self.evidence.add(self._callees(*pair))
            except Parted:
                # A composite always runs, so its caller's region can still judge it.
                if match is same[-1] and node.op != "STABLEHLO_COMPOSITE":
                    raise
                continue
            self._unpaired_effects.discard(match)
            for ours, theirs in zip(match.outputs, node.outputs, strict=True):
                self._merge(self._resolved(ours), theirs)
            return True
        if _is_effect(node):
            self._unpaired_effects.add(node)
        elif node.op == "IF":
            self.evidence.inconclusive.append(
                f"the branches that give {node.output.name!r} have no match"
            )
        return False

    def _takes_same(self, old: Node, new: Node) -> bool:
        kinds = [[(v.dtype, v.rank) for v in (*n.inputs, *n.outputs)] for n in (old, new)]
        if operation(old) != operation(new) or kinds[0] != kinds[1]:
            return False
        try:
            for pair in zip(old.inputs, list(new.inputs), strict=True):
                self._force(*pair)
        except Parted:
            if _is_effect(new):
                raise
            return False
        return True

    def _align_callees(self, old: Graph, new: Graph) -> Evidence:
        if (len(old.inputs), len(old.outputs)) != (len(new.inputs), len(new.outputs)):
            raise Parted("they call subgraphs with different arguments")
        return Alignment(self._judge, self._variables, may_requantize=self._may_requantize).join(
            Copier().graph(old), Copier().graph(new)
        )

    def _force_scores(self, old: Value, new: Value) -> None:
        """A label can stay the same over any number of trials while its scores are wrong."""
        makers = [each.made_by(*_KEEP_ORDER) for each in (old, new)]
        if len({node and node.op for node in makers}) > 1:
            old, new = (n.inputs[0] if n else v for n, v in zip(makers, (old, new), strict=True))
        if (old.dtype, old.shape, scheme(old)) == (new.dtype, new.shape, scheme(new)):
            self._force(old, new)

    def _try_cuts(self, node: Node, counterparts: Counterparts) -> None:
        trail = max(
            (self._trails.get(v, _Trail()) for v in node.inputs), key=_misses, default=_Trail()
        )
        for value in node.outputs:
            self._trails[value] = trail
            if value in self._outputs:
                self._force(self._outputs[value], value)
                continue
            ours = counterparts.of(value)
            if ours is None or value.dtype is DType.RESOURCE:
                continue
            is_namesake = ours.name == value.name
            # After the first few misses ever fewer are tried, which keeps the work near linear.
            is_due = trail.misses < 4 or trail.misses.bit_count() == 1
            if is_due or (is_namesake and not trail.start):
                finding = self._finding(ours, value, is_namesake)
                if finding.fault is None and (is_namesake or finding.is_right):
                    self._accept(ours, value, finding)
                    continue
                trail = trail._replace(start=trail.start or (ours.name if is_namesake else None))
            self._trails[value] = trail._replace(misses=trail.misses + 1)

    def _force(self, old: Value, new: Value) -> None:
        new = self._resolved(new)
        if self._identity(old) == self._identity(new):
            return
        finding = self._finding(old, new, is_counterpart=True)
        if finding.fault is None:
            self._accept(old, new, finding)
            return
        start = self._trails.get(new, _Trail()).start
        where = f"; they first differ at {start!r}" if start not in (None, old.name) else ""
        problem = f"tensor {old.name!r} {finding.fault} when its region runs alone{where}"
        if not (self._trusts_trial and self._observation.shows_equal(old, new)):
            raise Parted(problem)
        self.evidence.warnings.append(f"On other inputs than those given, {problem}.")
        self._merge(old, new)

    def _finding(self, old: Value, new: Value, is_counterpart: bool) -> Finding:
        change = Change(self._cone(old, True), [old], self._cone(new, False), [new])
        finding = self._judge(change)
        is_same = finding.is_right and not finding.error.absolute
        # Behind a tensor that is known to differ, a long region's own noise would hide the fault.
        is_sound = not self._trails.get(new, _Trail()).start
        if self._may_requantize and not is_same and is_sound and _is_other_arithmetic(change):
            by_reference = self._judge(replace(change, requantizes=True))
            if by_reference.distances or (by_reference.fault and finding.fault):
                return by_reference
        if finding.is_right:
            if scheme(old) and finding.error.absolute and self._trails.get(new, _Trail()).start:
                return Finding(fault="is off by a step")  # That is a fault fading, and no rounding.
            self.changes.append(change)
        elif finding.inconclusive and is_counterpart and (gap := self._observation.gap(old, new)):
            if self._observation.shows_equal(old, new):
                return Finding(error=gap.error)
            if gap.share:
                return Finding(fault=f"differs by {gap.error.absolute:.3g}")
        return finding

    def _accept(self, old: Value, new: Value, finding: Finding) -> None:
        if reason := finding.inconclusive:
            self.evidence.inconclusive.append(f"tensor {old.name!r} is not verified: {reason}")
        else:
            self.evidence.findings.append(finding)
        self._merge(old, new)

    def _cone(self, value: Value, is_old: bool) -> dict[Node, None]:
        """Return the nodes that compute `value` from constants and merged values."""
        nodes: dict[Node, None] = {}
        pending = [value] if is_old or value not in self._cuts else []
        for each in pending:
            if each.producer is not None and each.producer not in nodes:
                nodes[each.producer] = None
                pending += [
                    v
                    for v in each.producer.inputs
                    if not is_stored(v) and (v not in self._cuts or v.dtype is DType.RESOURCE)
                ]
        return nodes

    def _merge(self, old: Value, new: Value) -> None:
        if new not in self._cuts and new.buffer is None:
            self._merged[new] = old
            self._cuts.add(old)
            self._new.redirect(new, old)

    def _resolved(self, value: Value) -> Value:
        return self._merged.get(value, value)


def _is_other_arithmetic(change: Change) -> bool:
    """Whether the arithmetic differs. The same operators with other numbers are another model.

    So are the same quantized operators, at the same scales, with other float ones beside them.
    """
    sides = change.old_nodes, change.new_nodes
    old, new = (Counter(node.op for node in nodes if node.op not in MOVEMENT) for nodes in sides)
    ours, theirs = (
        Counter(
            (node.op, *schemes)
            for node in nodes
            if any(schemes := [*map(scheme, (*node.inputs, *node.outputs))])
        )
        for nodes in sides
    )
    return old != new and ours != theirs


def _misses(trail: _Trail) -> int:
    return trail.misses


def _handles(node: Node) -> list[Value]:
    return [each for each in node.inputs if each.dtype is DType.RESOURCE]


def _is_effect(node: Node) -> bool:
    return not node.outputs or (bool(node.subgraphs) and _has_state(node))


def _has_state(node: Node) -> bool:
    """A Flex operator counts as having none, since one that has any is never run."""
    if not node.subgraphs:
        return node.is_stateful or (node.is_custom and not node.op.startswith(FLEX))
    inner = (each for graph in node.subgraphs for each in graph.nodes)
    return node.is_stateful and (bool(_handles(node)) or any(map(_has_state, inner)))
