"""Two operators that do the same to the same values become one."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from circlepass.ir import OPTION_DEFAULTS, Node, Value
from circlepass.ops import COMMUTATIVE, ERF, ERFC, VIEWS
from circlepass.passes.common.views import stand_in
from circlepass.rewrite import Numbers, Patch, Rule, Stage

_SMALL_BYTES = 256
"""Constants up to this size are compared by their contents."""

_UNORDERED = COMMUTATIVE - {"MAXIMUM", "MINIMUM"}
"""MAXIMUM and MINIMUM are ordered, since which operand is NaN decides their result."""


class SameOperator(Rule):
    """Compute once what several operators compute from the same values."""

    name = "common_subexpression_elimination"
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED

    def rewrite(self, op: Patch, node: Node) -> None:
        for value in node.inputs:
            if len(value.users) == 1 and not _is_small(value):
                return
        if not is_repeatable(node) or node.intermediates or not all(node.outputs):
            return
        key, seen = _key(node), op.context.memory.setdefault(SameOperator, {})
        earlier = seen.get(key, node)
        if earlier is node or earlier.graph is None or _key(earlier) != key:
            seen[key] = node
            return
        pairs = list(zip(node.outputs, earlier.outputs, strict=True))
        if any(old.shape != new.shape for old, new in pairs):
            return
        if any(old.is_visible and new.is_visible for old, new in pairs):
            # Two outputs must stay two tensors, but one can be a copy of the other.
            copy = stand_in(op, earlier.output, node.output)
            if copy is None or node.op in VIEWS or len(pairs) > 1:
                return
            pairs = [(node.output, copy)]
        op.stop_at(*node.inputs)
        op.take_activation(node)
        for old, new in pairs:
            op.replace(old, new)


def is_repeatable(node: Node) -> bool:
    """Whether it is pure. Among custom operators that is known only of Erf and Erfc."""
    return node.is_pure or ((node.op in ERF or node.op in ERFC) and not node.is_stateful)


def _is_small(value: Value) -> bool:
    is_plain = not value.sparsity and not value.opaque
    return value.buffer is not None and len(value.buffer) <= _SMALL_BYTES and is_plain


def _key(node: Node) -> Hashable:
    operands = [
        (value.dtype, value.shape, value.quantization, value.buffer.read(0, _SMALL_BYTES).tobytes())
        if value.buffer is not None and _is_small(value)
        else value
        for value in node.inputs
    ]
    options = OPTION_DEFAULTS | node.options
    if node.op == "RESHAPE" and node.input(1).rank == 1:
        options.pop("new_shape", None)  # The operand overrules it.
    return (
        node.op,
        frozenset(operands) if node.op in _UNORDERED else tuple(operands),
        frozenset((name, kept) for name, item in options.items() if (kept := _frozen(item)) != 0),
        tuple((value.dtype, value.quantization) for value in node.outputs),
    )


def _frozen(item: Any) -> Hashable:
    if isinstance(item, np.ndarray):
        return item.tobytes()
    if isinstance(item, list | tuple):
        return tuple(map(_frozen, item))
    return _frozen(list(item.items())) if isinstance(item, dict) else item
