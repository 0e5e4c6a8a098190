"""The least and the greatest number that an integer tensor can hold in a run that succeeds."""

from __future__ import annotations

import math
from functools import cache
from itertools import product
from typing import TypeAlias

import numpy as np

from circlepass.ir import DYNAMIC, DType, Node, Value
from circlepass.ops import MOVEMENT, PADS, VIEWS, data_inputs, names

Span: TypeAlias = tuple[int, int]

COPYING = MOVEMENT - PADS
"""Each element of a result is one of the data."""

_DEPTH = 12
_CHOOSING = names("MAXIMUM MINIMUM REDUCE_MAX REDUCE_MIN")
_BOUNDED = COPYING | _CHOOSING | names("ADD CAST CUMSUM FLOOR_DIV FLOOR_MOD MUL SUB SUM")
_SELECTS = names("SELECT SELECT_V2")
_KEEP_ALL = VIEWS | names("CONCATENATION PACK TRANSPOSE")


@cache
def _of_type(dtype: DType) -> Span:
    if dtype is DType.BOOL:
        return 0, 1
    limits = np.iinfo(dtype.numpy if dtype.numpy and dtype.numpy.kind in "iu" else np.int64)
    return limits.min, limits.max


def _is_within(inner: Span, outer: Span) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _common(*spans: Span) -> Span:
    return max(each[0] for each in spans), min(each[1] for each in spans)


class Spans:
    """Finds the spans of values in a graph that does not change meanwhile."""

    def __init__(self) -> None:
        # The search goes both up and down, and so meets a value on exponentially many paths.
        self._made, self._needed = cache(self._find_made), cache(self._find_needed)

    def of(self, value: Value) -> Span:
        return _common(self._made(value, _DEPTH), self._needed(value, _DEPTH))

    def fits_int32(self, value: Value) -> bool:
        return _is_within(self.of(value), _of_type(DType.INT32))

    def _find_made(self, value: Value, depth: int) -> Span:
        """The bounds that follow from what computes `value`."""
        whole, numbers = _of_type(value.dtype), value.const
        if value.dtype.is_float:
            return whole
        if numbers is not None and numbers.size:
            return int(numbers.min()), int(numbers.max())
        if value.producer is None or not depth:
            return self._needed(value, depth)
        ends = self._ends(value.producer, depth - 1)
        # Beyond its type, a result wraps around.
        return (
            (min(ends), max(ends)) if ends and _is_within((min(ends), max(ends)), whole) else whole
        )

    def _ends(self, node: Node, depth: int) -> list[int]:
        """Numbers between which all results lie, or none."""
        if node.op in ("ARG_MAX", "ARG_MIN"):
            return [0, size - 1] if (size := node.inputs[0].size) else []
        if node.op in _SELECTS:
            return [end for each in node.inputs[1:] for end in self._made(each, depth)]
        if node.op not in _BOUNDED:
            return []
        spans = [self._made(each, depth) for each in data_inputs(node)]
        if node.activation:
            return []
        if node.op in ("CUMSUM", "SUM"):
            shape, axes = node.inputs[0].static_shape, node.inputs[1].ints
            count = math.prod(shape[axis] for axis in axes) if shape and axes else 0
            return [0, *(end * count for end in spans[0])] if count else []
        if node.op in ("FLOOR_DIV", "FLOOR_MOD"):
            limit = spans[0] if node.op == "FLOOR_DIV" else spans[1]
            return [0, *limit] if spans[1][0] > 0 else []
        combine = {"ADD": int.__add__, "SUB": int.__sub__, "MUL": int.__mul__}.get(node.op)
        combine = {"MAXIMUM": max, "MINIMUM": min}.get(node.op, combine)
        return [combine(a, b) for a, b in product(*spans)] if combine else [*sum(spans, ())]

    def _find_needed(self, value: Value, depth: int) -> Span:
        """The bounds that follow from what reads `value`: a lookup fails outside its table."""
        found = [_of_type(value.dtype)]
        for node in value.users if depth else ():
            if not node.outputs or not node.output.size:
                continue
            if node.op == "GATHER" and value is node.inputs[1] and node.inputs[0].shape:
                if (length := node.inputs[0].shape[node.option("axis")]) != DYNAMIC:
                    found.append((0, length - 1))
            elif node.op in _KEEP_ALL and value in data_inputs(node):
                found.append(self._needed(node.output, depth - 1))
            elif node.op == "ADD":
                found += self._before_adding(
                    node, value, self._needed(node.output, depth - 1), depth - 1
                )
            elif node.op in _SELECTS and value in node.inputs[1:]:
                # `where(i < 0, i + n, i)`: whichever is chosen bounds `i`.
                shifted = node.inputs[2 if node.inputs[1] is value else 1].made_by("ADD")
                if shifted and value in shifted.inputs and shifted.output.shape == value.shape:
                    after = self._needed(node.output, depth - 1)
                    for low, high in self._before_adding(shifted, value, after, depth - 1):
                        found.append((min(low, after[0]), max(high, after[1])))
        return _common(*found)

    def _before_adding(self, add: Node, value: Value, after: Span, depth: int) -> list[Span]:
        """The span of the operand `value`, if that of the sum tells it."""
        least, most = self._made(add.inputs[add.inputs[0] is value], depth)
        before = after[0] - most, after[1] - least
        return [before] if not add.activation and _is_within(before, _of_type(value.dtype)) else []
