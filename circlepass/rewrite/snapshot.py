"""A region and its replacement as two small graphs, to be drawn or to be run side by side."""

from __future__ import annotations

from collections import Counter

from circlepass.graph import Graph, Node, Value
from circlepass.graph.copying import Copier
from circlepass.graph.model import execution_order
from circlepass.rewrite.region import Region, is_stored


def snapshots(region: Region, context: int = 0) -> tuple[Graph, Graph]:
    """Before and after, with the same inputs, which lie up to `context` operators further up."""
    shared, replacements = _ties(region) | _above(region, context), region.patch.replacements
    sides = [
        (_with_sources(list(nodes), list(outputs), shared), list(outputs))
        for nodes, outputs in (
            (region.nodes, replacements),
            (region.new_nodes, replacements.values()),
        )
    ]
    inputs = dict.fromkeys(each for side in sides for each in _free_values(*side))
    before, after = (Copier().part(inputs, outputs, nodes) for nodes, outputs in sides)
    return before, after


def _ties(region: Region) -> set[Node]:
    """The nodes just above the region that relate its inputs to each other, as twin layers do."""
    ends = dict.fromkeys([*(each for node in region.nodes for each in node.inputs), *region.read])
    paths = [
        _ancestry(v) for v in ends if v and v.producer not in region.nodes and not is_stored(v)
    ]
    ties, visits = set(region.nodes), Counter(value for path in paths for value in path)
    for path in paths:
        for depth, value in enumerate(path):
            if visits[value] > 1:
                ties.update(each.producer for each in path[:depth] if each.producer)
                break
    return ties


def _above(region: Region, depth: int) -> set[Node]:
    """A rule may rely on what these guarantee: that a value is a mask, or is not negative."""
    found: set[Node] = set()
    values = [*(each for node in region.nodes for each in node.inputs), *region.read]
    for _ in range(depth):
        nodes = {value.producer for value in values if value.producer} - found
        nodes = {n for n in nodes if n.is_pure and not any(v.quantization for v in n.inputs)}
        found |= nodes
        values = [value for node in nodes for value in node.inputs]
    return found


def _ancestry(value: Value) -> list[Value]:
    path = [value]
    while len(path) < 5 and (node := path[-1].producer) and node.is_pure and node.inputs:
        path.append(node.inputs[0])
    return path


def _with_sources(nodes: list[Node], outputs: list[Value], shared: set[Node]) -> list[Node]:
    found = dict.fromkeys(nodes)
    pending = [*outputs, *(each for node in nodes for each in node.inputs)]
    for value in pending:
        node = value.producer
        if node is not None and node not in found and (node in shared or value.is_const):
            found[node] = None
            pending += node.inputs
    return execution_order(found)


def _free_values(nodes: list[Node], outputs: list[Value]) -> list[Value]:
    read = [*(each for node in nodes for each in node.inputs), *outputs]
    inside = set(nodes)
    return [
        v for v in read if v and v.producer not in inside and not (is_stored(v) or v.is_variable)
    ]
