"""Builds a mask once, however many layers ask for it."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Hashable
from typing import TypeAlias

import numpy as np

from circlepass.ir import Array, Value
from circlepass.rewrite import Patch

Change: TypeAlias = Callable[[Patch], None]
"""Fills a patch, or leaves it empty."""

_MAX_STORED_ELEMENTS = 4096
"""A larger mask of constants is computed when the model runs, so that the file does not grow."""

_IN_NUMPY: dict[str, Callable[..., Array]] = {
    "ADD": np.add,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
    "MINIMUM": np.minimum,
    "SELECT_V2": np.where,
    "SUB": np.subtract,
}


def built_once(op: Patch, kind: str, *operands: Value | float) -> Value:
    """`kind(*operands)`, or the value that an earlier layer got for the same."""
    values = [each if isinstance(each, Value) else op.constant(each) for each in operands]
    op.stop_at(*values)
    key = (__name__, kind, *map(_identity, values))
    known: Value | None = op.context.memory.get(key)
    if known is None or not known.users:
        known = op.context.memory[key] = _stored(op, kind, values) or op.call(kind, *values)
    return known


def _identity(value: Value) -> Hashable:
    numbers = value.const
    if numbers is None:
        return value
    return numbers.shape, numbers.dtype, hashlib.sha256(numbers.tobytes()).digest()


def _stored(op: Patch, kind: str, values: list[Value]) -> Value | None:
    if not all(value.is_const for value in values):
        return None
    if math.prod(np.broadcast_shapes(*(v.dims for v in values))) > _MAX_STORED_ELEMENTS:
        return None
    with np.errstate(all="ignore"):
        return op.constant(_IN_NUMPY[kind](*(value.const for value in values)))
