"""The tables in which a target describes itself. tests/targets/ checks each against its runtime.

A table has lines of `OPERATORS: ...`. An indented line continues the one before it, and `*` stands
for every operator. ops/conditions.py has the words of a CONDITION.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Generic, TypeAlias, TypeVar

from circlepass.formats.spelling import check_spelling, option_names
from circlepass.ir import DType, Node
from circlepass.ir.wiring import Wiring
from circlepass.ops import Condition, rows
from circlepass.wording import unknown

Test: TypeAlias = Callable[[Node, Wiring], object]
"""Whether a node has a form. It finds the node's neighbours through the wiring."""

_TABLED = ("float32", "float16", "float64", "int8", "uint8", "int16", "int32", "int64", "bool")
"""Nothing is known, and so nothing objected, about any other type."""

AS_IT_IS = Wiring()
_Verdict = TypeVar("_Verdict")


class Types:
    """Lines of `OPERATORS: the types of data that they take`, or `*` where that is not tabled."""

    def __init__(self, table: str = "") -> None:
        self.refused: dict[str, set[DType]] = {}
        for ops, text in rows(table):
            taken = _TABLED if text == "*" else text.split()
            for name in set(taken).difference(_TABLED):
                raise TypeError(unknown("type", name, _TABLED))
            for op in ops:
                check_spelling(op)
                self.refused[op] = {DType[name.upper()] for name in _TABLED if name not in taken}


class _Forms(Generic[_Verdict]):
    """Lines of `OPERATORS: CONDITION -> verdict`."""

    _read: Callable[[str], _Verdict]

    def __init__(self, table: str = "") -> None:
        self._tests: dict[str, list[tuple[Test, _Verdict]]] = {}
        for ops, text in rows(table):
            condition, arrow, verdict = text.partition(" -> ")
            if not arrow:
                raise TypeError(f"{text!r} lacks ' -> ' and a verdict")
            self.add(ops, self._read(verdict))(_as_test(Condition(condition), ops))

    def add(self, ops: Iterable[str], verdict: _Verdict) -> Callable[[Test], Test]:
        """A decorator, for a form that no condition can state."""

        def register(test: Test) -> Test:
            for op in ops:
                if op != "*":
                    check_spelling(op)
                self._tests.setdefault(op, []).append((test, verdict))
            return test

        return register

    @property
    def verdicts(self) -> set[_Verdict]:
        return {verdict for tests in self._tests.values() for _, verdict in tests}

    def concerns(self, op: str) -> bool:
        return op in self._tests or "*" in self._tests

    def of(self, node: Node, wiring: Wiring = AS_IT_IS) -> list[_Verdict]:
        tests = (*self._tests.get(node.op, ()), *self._tests.get("*", ()))
        return [verdict for test, verdict in tests if test(node, wiring)]


def _as_test(condition: Condition, ops: list[str]) -> Test:
    for op in ops:
        if op != "*":
            check_spelling(op)
        condition.check_spelling(partial(option_names, op))
    return lambda node, _: condition.holds(node)


class Faults(_Forms[str]):
    """The verdict describes the form, as it follows the operator's name in a sentence."""

    _read = str

    def joined(self, other: Faults, remark: str = "") -> Faults:
        """These faults, and those of `other` with `remark` after each verdict."""
        both = Faults()
        for faults, suffix in ((self, ""), (other, remark)):
            for op, tests in faults._tests.items():
                for test, verdict in tests:
                    both.add([op], type(verdict)(verdict + suffix))(test)
        return both


class Aliasing(str):
    """The verdict on a miscompile that comes from how a runtime shares memory between tensors.

    Another form of the same operator would only move it on to the next tensor.
    """


class Slowdowns(_Forms[float]):
    """The verdict is how many times as long as usual the form takes."""

    _read = float

    def without(self, op: str) -> Slowdowns:
        rest = Slowdowns()
        rest._tests = {each: tests for each, tests in self._tests.items() if each != op}
        return rest
