"""Tells where two computed lists of sizes differ by constants, as paddings and their crops do."""

from __future__ import annotations

import numpy as np

from circlepass.ir import Array, Node, Value
from circlepass.ir.model import execution_order
from circlepass.ops import MAX_ELEMENTS, VIEWS, data_inputs, evaluate, names

_MAX_NODES = 96
_MOVES = VIEWS | names("CONCATENATION GATHER PACK SLICE STRIDED_SLICE TRANSPOSE UNPACK")


def constant_difference(first: Value, second: Value) -> Array | None:
    """`first - second`, if it is the same in every run.

    Both are sums of constants and of unknown integers. A linear function is constant if no single
    unknown changes it.
    """
    nodes, unknowns = _linear_part([first, second])
    if first.shape != second.shape or not all(0 < (v.size or 0) <= MAX_ELEMENTS for v in unknowns):
        return None
    zeros = {value: np.zeros(value.dims, value.dtype.numpy) for value in unknowns}

    def difference(known: dict[Value, Array]) -> Array | None:
        for node in nodes:
            results = evaluate(node, [known.get(each, each.const) for each in node.inputs])
            if results is None:
                return None
            known.update(zip(node.outputs, results, strict=True))
        left, right = (np.asarray(known.get(each, each.const)) for each in (first, second))
        return np.asarray(left - right)

    found = difference(dict(zeros))
    for value, blank in zeros.items():
        for unit in np.eye(blank.size, dtype=blank.dtype):
            other = difference(zeros | {value: unit.reshape(blank.shape)})
            if found is None or other is None or not np.array_equal(found, other):
                return None
    return found


def measured(*sizes: Value) -> list[Value]:
    """The tensors from whose shapes `sizes` are computed."""
    seen, found = list(sizes), []
    for value in seen:
        if node := value.made_by("SHAPE"):
            found += node.inputs
        elif value.producer and len(seen) < 4 * _MAX_NODES:
            seen += [v for v in value.producer.inputs if v.producer and v not in seen]
    return found


def _linear_part(pending: list[Value]) -> tuple[list[Node], list[Value]]:
    """The operators that only add and move, in order, and the computed values that they read."""
    nodes: dict[Node, None] = {}
    unknowns: dict[Value, None] = {}
    while pending:
        value = pending.pop()
        node = value.producer
        if value.is_const or node in nodes:
            continue
        if node is None or len(nodes) == _MAX_NODES or not _is_linear(node):
            unknowns[value] = None
        else:
            nodes[node] = None
            pending += node.inputs
    return execution_order(nodes), list(unknowns)


def _is_linear(node: Node) -> bool:
    if node.op in ("ADD", "SUB"):
        return not node.activation
    moved = data_inputs(node)
    return node.op in _MOVES and all(each.is_const or each in moved for each in node.inputs)
