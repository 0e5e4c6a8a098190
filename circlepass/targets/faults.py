"""Forms that a runtime refuses or gets wrong, each with the words that describe it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from circlepass.ir.node import Node
from circlepass.ir.wiring import Wiring
from circlepass.ops import Condition, rows

Test: TypeAlias = Callable[[Node, Wiring], object]
"""Whether a node has the form. It finds the node's neighbours through the wiring."""


class Faults:
    def __init__(self, table: str = "") -> None:
        """`table` has lines of `OPERATORS: CONDITION -> what`, as the limits in `kernels` do."""
        self._tests: dict[str, list[tuple[Test, str]]] = {}
        for ops, text in rows(table):
            condition, _, what = text.partition(" -> ")
            self.add(ops, what)(_as_test(Condition(condition)))

    def add(self, ops: Iterable[str], what: str) -> Callable[[Test], Test]:
        """A decorator, for a form that no Condition can state. `*` stands for every operator."""

        def register(test: Test) -> Test:
            for op in ops:
                self._tests.setdefault(op, []).append((test, what))
            return test

        return register

    @property
    def descriptions(self) -> set[str]:
        return {what for tests in self._tests.values() for _, what in tests}

    def of(self, node: Node, wiring: Wiring) -> list[str]:
        tests = (*self._tests.get(node.op, ()), *self._tests.get("*", ()))
        return [what for test, what in tests if test(node, wiring)]


def _as_test(condition: Condition) -> Test:
    return lambda node, _: condition.holds(node)
