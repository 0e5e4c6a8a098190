"""Conditions on a node, written in words, for the tables of versions and of kernel limits.

Every word must hold. `a|b` holds if either does, and `!a` if `a` does not.

    int8, 1:int8, out:int8    the type of the operator's data, of input 1, of the result
    float8                    either of its two layouts
    rank>4, 1:rank<2          the highest rank of an input; that of input 1, or with out: the result
    inputs<3                  the number of inputs
    has:3, computed:1         input 3 is present; input 1 is present and no constant of the file
    hybrid, broadcasts, ...   see _TRAITS
    adj_x, weights_format=1   any other word is an option, which is set or has this value
"""

from __future__ import annotations

import operator
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TypeAlias

from circlepass.ir.constants import block_fields
from circlepass.ir.dtypes import DYNAMIC, DType
from circlepass.ir.node import Node
from circlepass.ir.value import ABSENT, Value
from circlepass.ops.entry import data
from circlepass.wording import unknown

_Test: TypeAlias = Callable[[Node], object]


def _is_hybrid(node: Node) -> bool:
    narrow = (DType.INT8, DType.UINT8, DType.INT4, DType.INT2)
    return data(node).dtype is DType.FLOAT32 and node.input(1).dtype in narrow


def _is_per_channel(node: Node) -> bool:
    holders = {"QUANTIZE": node.outputs, "DEQUANTIZE": node.inputs}.get(node.op, node.inputs[1:2])
    return any(each.quantization and each.quantization.scale.size > 1 for each in holders)


def _is_grouped(node: Node) -> bool:
    given, taken = ((node.input(position).shape or (DYNAMIC,))[-1] for position in (0, 1))
    return given != taken and DYNAMIC not in (given, taken)


def _magnifies(node: Node) -> bool:
    """Whether a quantized product is rescaled by 1 or more."""
    schemes = [value.quantization for value in (*node.inputs, *node.outputs)]
    scales = [float(each.scale[0]) for each in schemes if each and each.scale.size]
    return len(scales) == 3 and scales[0] * scales[1] >= scales[2] > 0


def _drops_inner_axes(node: Node) -> bool:
    """Whether a reduction of rank 4 drops any axes but the last, or height and width, or three."""
    before, after = node.input(0).dims, (node.outputs and node.output.shape) or ()
    return len(before) == 4 and len(after) in (2, 3) and after not in (before[:3], before[::3])


def _rank(node: Node) -> int:
    return max((value.rank or 0 for value in node.inputs), default=0)


_TRAITS: dict[str, _Test] = {
    "blockwise": lambda node: block_fields(node.input(1).quantization),
    "broadcasts": lambda node: len({value.shape for value in node.inputs}) > 1,
    "dilated": lambda node: {node.option(f"dilation_{axis}_factor") for axis in "hw"} != {1},
    "drops_inner_axes": _drops_inner_axes,
    "grouped": _is_grouped,
    "hybrid": _is_hybrid,
    "magnifies": _magnifies,
    "per_channel": _is_per_channel,
    "quantized": lambda node: data(node).quantization,
    "sparse": lambda node: node.input(1).sparsity,
}


_TYPES: dict[str, list[DType]] = {}
for _each in DType:
    _TYPES.setdefault(_each.name.partition("_E")[0].lower(), []).append(_each)

_COMPARISONS = {"<": operator.lt, ">": operator.gt, "=": operator.eq}


def _operand(place: str) -> Callable[[Node], Value]:
    if place == "out":
        return lambda node: node.output if node.outputs else ABSENT
    return (lambda node: node.input(int(place))) if place else data


def _measure(place: str, name: str) -> Callable[[Node], int | None]:
    if name == "inputs":
        return lambda node: len(node.inputs)
    if name != "rank":
        return lambda node: node.option(name)
    operand = _operand(place)
    return (lambda node: operand(node).rank) if place else _rank


def _test(word: str) -> _Test:
    if word.startswith("!"):
        opposite = _test(word[1:])
        return lambda node: not opposite(node)
    if word in _TRAITS:
        return _TRAITS[word]
    place, _, rest = word.rpartition(":")
    if place == "has":
        return _operand(rest)
    if place == "computed":
        return lambda node: (value := node.input(int(rest))) and value.buffer is None
    if dtypes := _TYPES.get(rest):
        operand = _operand(place)
        return lambda node: (value := operand(node)).dtype in dtypes and value
    name, *comparison = re.split("([<>=])", rest)
    measure = _measure(place, name)
    if not comparison:
        return measure
    compare, number = _COMPARISONS[comparison[0]], int(comparison[1])
    return lambda node: (found := measure(node)) is not None and compare(found, number)


def rows(table: str) -> Iterator[tuple[list[str], str]]:
    """The lines `OPERATORS: text` of a table. An indented line continues the one before it."""
    for line in filter(None, textwrap.dedent(table).replace("\n    ", " ").splitlines()):
        ops, colon, text = line.partition(": ")
        if not colon:
            raise TypeError(f"{line!r} lacks ': ' after its operators")
        yield ops.split(), text


class Condition:
    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def _clauses(self) -> list[list[_Test]]:
        return [[_test(word) for word in clause.split("|")] for clause in self.text.split()]

    def check_spelling(self, options_of: Callable[[], Iterable[str]]) -> None:
        """Raise for a word that is none of the above, nor one of the operator's options."""
        known = [*_TRAITS, *_TYPES, "computed", "has", "inputs", "out", "rank"]
        for word in re.findall(r"[a-zA-Z_]\w*", self.text):
            if word not in known and word not in options_of():
                raise TypeError(unknown("condition", word, [*known, *options_of()]))
        for comparison in re.findall(r"[<>=][^ |]*", self.text):
            if not re.fullmatch(r".-?\d+", comparison):
                raise TypeError(f"{self.text!r}: compare by <, > or = with a whole number")

    def excludes(self, dtype: DType) -> bool:
        """Whether it never holds for an operator with data of this type."""
        return any(
            all(word in _TYPES and dtype not in _TYPES[word] for word in clause.split("|"))
            for clause in self.text.split()
        )

    def holds(self, node: Node) -> bool:
        for clause in self._clauses:  # Loops, since this runs several times for every operator.
            for test in clause:
                if test(node):
                    break
            else:
                return False
        return True
