"""The table of shape rules, and the arithmetic that they share."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from circlepass.ir.dtypes import DYNAMIC, DType, Shape
from circlepass.ir.node import Node
from circlepass.ir.value import Value
from circlepass.ops.kinds import UNARY, data_position, names


class ShapeError(Exception):
    """An operator's inputs and options do not fit together."""


class UnknownRank(Exception):
    """A rule cannot tell even the rank of the result."""


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape | None


ShapeRule: TypeAlias = Callable[[Node], Shape | list[Shape]]
"""Gives the shape of the one result, or a list for an operator with several."""

TypeRule: TypeAlias = Callable[[Node], DType | list[DType]]
"""A list where the results differ in type."""

_RULES: dict[str, tuple[ShapeRule, TypeRule | None]] = {}


_REQUIRED_INPUTS = {
    **dict.fromkeys(names("BCQ_FULLY_CONNECTED CONV_3D_TRANSPOSE TRANSPOSE_CONV"), 3),
    **dict.fromkeys(names("CONV_2D CONV_3D DEPTHWISE_CONV_2D FULLY_CONNECTED GRU SVDF"), 2),
    **dict.fromkeys(names("BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN LSTM"), 1),
    **dict.fromkeys(names("RESHAPE UNIDIRECTIONAL_SEQUENCE_LSTM"), 1),
}
"""For the operators whose later inputs may be absent."""


def shape_rule(*ops: str, dtype: TypeRule | None = None) -> Callable[[ShapeRule], ShapeRule]:
    """Without `dtype`, the results have the type of the operator's data."""

    def register(rule: ShapeRule) -> ShapeRule:
        _RULES.update(dict.fromkeys(ops, (rule, dtype)))
        return rule

    return register


def infer(node: Node) -> list[TensorType] | None:
    """One type for each result, or None for an operator without a rule."""
    if node.op not in _RULES:
        return None
    rule, type_rule = _RULES[node.op]
    required = node.inputs[: _REQUIRED_INPUTS.get(node.op)]
    if not all(required) or (node.op in UNARY and len(required) != 1):
        raise ShapeError(f"{node.kind} has too few inputs, or too many")
    try:
        dtype = type_rule(node) if type_rule else node.inputs[data_position(node.op)].dtype
        shapes: Sequence[Shape | None]
        try:
            found = rule(node)
            shapes = found if isinstance(found, list) else [found]
        except UnknownRank:
            count = len(node.outputs) or node.option("num_splits") or node.option("num") or 1
            shapes = [None] * (len(dtype) if isinstance(dtype, list) else count)
    except (IndexError, ValueError, ZeroDivisionError):
        raise ShapeError(f"the inputs or options of {node.kind} are malformed") from None
    if isinstance(dtype, list):
        return list(map(TensorType, dtype, shapes))
    return [TensorType(dtype, shape) for shape in shapes]


def chosen_type(option: str, default: DType, result: int = 0) -> Callable[[Node], DType]:
    """For a type that an option chooses. Runtimes go by the result's, where there is one."""

    def rule(node: Node) -> DType:
        if node.outputs:
            return node.outputs[result].dtype
        return DType(node.options.get(option, default))

    return rule


def dims(value: Value) -> Shape:
    if value.shape is None:
        raise UnknownRank
    return value.shape


def unknown(rank: int | None) -> Shape:
    if rank is None:
        raise UnknownRank
    if rank > 64:
        raise ValueError(rank)
    return (DYNAMIC,) * rank


def product(sizes: Iterable[int]) -> int:
    sizes = tuple(sizes)
    return DYNAMIC if DYNAMIC in sizes else math.prod(sizes)


def total(sizes: Iterable[int]) -> int:
    sizes = tuple(sizes)
    return DYNAMIC if DYNAMIC in sizes else sum(sizes)


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"there is no axis {axis} at rank {rank}")
    return axis % rank


def agreed(first: int, second: int) -> int:
    """The size of two dimensions that must be equal."""
    if first != second and DYNAMIC not in (first, second):
        raise ShapeError(f"the sizes {first} and {second} should be equal")
    return max(first, second)


def broadcast(first: Shape, second: Shape) -> Shape:
    if first == second or not second:
        return first
    rank = max(len(first), len(second))
    merged = []
    for a, b in zip(*((1,) * (rank - len(each)) + each for each in (first, second)), strict=True):
        if a != b and a not in (1, DYNAMIC) and b not in (1, DYNAMIC):
            raise ShapeError(f"the shapes {list(first)} and {list(second)} do not broadcast")
        merged.append(b if a == 1 or (a == DYNAMIC and b != 1) else a)
    return tuple(merged)
