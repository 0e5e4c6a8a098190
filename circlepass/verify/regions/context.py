"""The operators above a region on which a right rewrite may rely."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import or_, xor

from circlepass.ir import FLEX, Node, Value
from circlepass.ir.change import Change, free_values
from circlepass.ops import LAYERS, MEASURES, MOVEMENT

_FLOAT_STEPS = 4
_MAX_NODES = 256


def context_of(change: Change) -> set[Node]:
    """Return the nodes that make an input a mask, a size or non-negative, or relate two inputs."""
    context = _guarantors(change.inputs())
    # A value that both sides read may have a long chain above it, so it is passed last.
    return _with_ties(change, context, xor) or _with_ties(change, context, or_) or context


def ties_of(change: Change) -> set[Node] | None:
    """Return only the nodes that relate two inputs."""
    return _with_ties(change, set(), xor)


def _guarantors(inputs: Iterable[Value]) -> set[Node]:
    found: dict[Node, int] = {}
    pending = [(value, _FLOAT_STEPS) for value in inputs]
    for value, steps in pending:
        node = value.producer
        if node is None or not _can_run_alone(node) or len(found) >= _MAX_NODES:
            continue
        if node.op in LAYERS and value.is_quantized and not node.activation:
            continue  # It may give any value, also those that no draw would make it give.
        is_arithmetic = (value.dtype.is_float or value.quantization) and node.op not in MOVEMENT
        steps -= bool(is_arithmetic)
        if steps > found.get(node, -1):
            found[node] = steps
            # Whatever goes into a layer, anything can come out.
            if node.op not in LAYERS and node.op not in MEASURES:
                pending += [(each, steps) for each in node.inputs]
    return set(found)


def _with_ties(
    change: Change, context: set[Node], passed: Callable[[set[Value], set[Value]], set[Value]]
) -> set[Node] | None:
    """Go up from the values `passed`, until both sides read the same ones, if that is near."""
    ties = set(context)
    while len(ties) < len(context) + _MAX_NODES:
        old, new = (
            free_values({node for node in nodes if node.op not in MEASURES}, outputs).keys()
            - {value for node in nodes for value in node.outputs}
            for nodes, outputs in change.parts(ties)
        )
        if old == new:
            return ties
        producers = [
            v.producer for v in passed(old, new) if v.producer and _can_run_alone(v.producer)
        ]
        if not producers:
            break
        last = max(node.position for node in producers)
        ties.update(node for node in producers if node.position == last)
    return None


def _can_run_alone(node: Node) -> bool:
    if node.op.startswith(FLEX):
        return all(value.dtype.numpy is not None for value in (*node.inputs, *node.outputs))
    return node.is_pure and not node.subgraphs
