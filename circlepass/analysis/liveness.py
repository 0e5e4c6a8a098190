"""How much memory a graph's computed tensors need at once."""

from __future__ import annotations

from itertools import accumulate

from circlepass.ir import Graph
from circlepass.ir.constants import is_unpacked


def peak_bytes(graph: Graph) -> int | None:
    """A tensor lives from its producer to its last reader. None if a size is unknown."""
    nodes = graph.nodes
    steps = {node: step for step, node in enumerate(nodes)}
    changes = [0] * (len(nodes) + 2)
    for value in graph.values:
        if is_unpacked(value) or not (value.producer or value.users or value.is_input):
            continue
        if value.size is None:
            return None
        first = steps[value.producer] if value.producer else 0
        stays = value.is_output or value.is_variable
        last = len(nodes) if stays else max(map(steps.__getitem__, value.users), default=first)
        size = value.size * (value.dtype.bits or 8) // 8
        changes[first] += size
        changes[last + 1] -= size
    for step, node in enumerate(nodes):
        inner = [*map(peak_bytes, node.subgraphs)]
        if None in inner:
            return None
        size = max(filter(None, inner), default=0)
        changes[step] += size
        changes[step + 1] -= size
    return max(accumulate(changes))
