"""The nodes that rules have yet to look at, so that a rewrite revisits only its neighbours."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence

from circlepass.ir import Node
from circlepass.rewrite.rule import Pass, Rule, Stage


class RuleIndex:
    """Rules by stage and root operator."""

    def __init__(self, rules: Sequence[tuple[Pass, Rule]]) -> None:
        self._rules = rules
        self._by_op: dict[str, dict[Stage, list[tuple[Pass, Rule]]]] = {}

    def __getitem__(self, op: str) -> dict[Stage, list[tuple[Pass, Rule]]]:
        if op not in self._by_op:
            stages = self._by_op[op] = {}
            for owner, rule in self._rules:
                if rule.roots is None or op in rule.roots:
                    stages.setdefault(rule.stage, []).append((owner, rule))
        return self._by_op[op]


class Worklist:
    def __init__(self, index: RuleIndex, nodes: Iterable[Node]) -> None:
        self._index = index
        self._queues: dict[Stage, OrderedDict[Node, None]] = {s: OrderedDict() for s in Stage}
        self.push(nodes)

    def push(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.outputs and node.graph is not None:
                for stage in self._index[node.op]:
                    self._queues[stage][node] = None

    def __iter__(self) -> Iterator[tuple[Node, Stage]]:
        """Yield from the earliest stage that has work, including work pushed meanwhile."""
        while True:
            for stage, queue in self._queues.items():
                if queue:
                    node, _ = queue.popitem(last=stage is Stage.NARROW)
                    if node.graph is not None:
                        yield node, stage
                    break
            else:
                return
