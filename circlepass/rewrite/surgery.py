"""Applies a patch that has passed the guards."""

from __future__ import annotations

from collections.abc import Iterable

from circlepass.ir import Graph, Node, Value
from circlepass.ops import ShapeError, refine
from circlepass.rewrite.region import Region


class Namer:
    """Gives new tensors names that their graph does not have yet."""

    def __init__(self, graph: Graph) -> None:
        self._taken = {value.name for value in graph.values}
        self._count = 0

    def name(self, value: Value, stem: str) -> None:
        while value and value.name is None:
            self._count += 1
            if f"{stem}_{self._count}" not in self._taken:
                value.name = f"{stem}_{self._count}"


def apply(region: Region, namer: Namer, pass_name: str) -> list[Node]:
    """Return the nodes around the change, where a rule may now match."""
    graph, replacements = region.patch.context.graph, region.patch.replacements
    lineage = tuple(node.lineage for node in region.nodes)
    position = max(node.position for node in region.nodes)
    for value in region.read:
        if value.buffer is not None and not value.users and value not in replacements.values():
            namer.name(value, f"{pass_name}/constant")
    for node in region.new_nodes:
        node.lineage = lineage
        graph.add(node, position)
    results = [*replacements.items()]
    # Only these are revisited: the value that they move to may have thousands of other users.
    users = [(list(old.users), new in region.read) for old, new in results]
    for index, (old, new) in enumerate(results):
        if _substitute(graph, old, new, new not in region.read) is old:
            results[index + 1 :] = [(a, old if b is new else b) for a, b in results[index + 1 :]]
    for node in region.new_nodes:
        for value in node.outputs:
            namer.name(value, f"{pass_name}/{node.kind.lower()}")
    for node in region.surviving:
        for value in node.outputs:
            namer.name(value, f"{pass_name}/unused")
    around = [*region.new_nodes]
    if any(
        node.is_custom or node.subgraphs for node in region.nodes
    ):  # Nothing inferred its shapes.
        around = _with_refined(around)
    for value in remove_dead(graph, region.nodes, also=region.nodes):
        if len(value.users) <= 3:  # A rule may want a sole user, or just queries, keys and values.
            around += [*([value.producer] if value.producer else []), *value.users]
    for moved, may_tell_more in users:
        around += _with_refined(moved) if may_tell_more else moved
    return around


def _substitute(graph: Graph, old: Value, new: Value, is_fresh: bool) -> Value:
    """Return whichever of the two lives on. Where it can be, that is `old`, with its name."""
    assert old.producer is not None
    graph.swap_output(old.producer, old, Value(old.dtype, old.shape, None, old.quantization))
    if new.buffer is not None and (old.is_visible or not new.users):
        old.buffer, old.sparsity = new.buffer, new.sparsity
        old.resize(new.shape)
        return old
    if new.producer is not None and (old.is_visible or (is_fresh and new.name is None)):
        graph.swap_output(new.producer, new, old)
        graph.redirect(new, old)
        return old
    graph.redirect(old, new)
    return new


def remove_dead(graph: Graph, candidates: Iterable[Node], also: Iterable[Node] = ()) -> list[Value]:
    """Remove the candidates that nothing needs, and in turn what only they needed.

    Of nodes that may have side effects, only those in `also` go. Return what lost a user.
    """
    pending, removable = list(candidates), set(also)
    released: dict[Value, None] = {}
    while pending:
        node = pending.pop()
        if node.graph is None or any(each.users or each.is_visible for each in node.outputs):
            continue
        if node in removable or node.is_pure:
            graph.remove(node)
            for value in node.inputs:
                released[value] = None
                if value.producer is not None:
                    pending.append(value.producer)
    return list(released)


def _with_refined(users: list[Node]) -> list[Node]:
    """`users`, and every node downstream whose shape their new input has just made known."""
    pending = [node for node in users if node.graph is not None]
    while pending:
        node = pending.pop()
        try:
            changed = refine(node)
        except ShapeError:
            continue  # The model cannot run at these sizes. That is for the runtime to say.
        if changed:
            following = [user for result in node.outputs for user in result.users]
            users += following
            pending += following
    return users
