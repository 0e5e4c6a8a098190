"""Removes what the input file holds and never uses. A rewrite removes its own leftovers."""

from __future__ import annotations

from circlepass.ir import Buffer, Graph, Model
from circlepass.passes.canonicalize.cleanup.common_subexpressions import is_repeatable
from circlepass.rewrite import ModelPass
from circlepass.rewrite.surgery import remove_dead


class DeadCode(ModelPass):
    """Remove the operators, tensors and buffers on which no output depends."""

    name = "remove_dead_code"

    def apply(self, model: Model) -> bool:
        pruned = [_prune(graph) for graph in model.graphs]
        # Converters leave empty entries behind, which alone are no reason to change a file.
        unused = [
            value.buffer for graph in model.graphs for value in graph.spare if not value.pinned
        ]
        has_waste = any(isinstance(each, Buffer) and len(each) for each in (*unused, *model.spare))
        if has_waste:
            model.drop_spare()
        return has_waste or any(pruned)


def _prune(graph: Graph) -> bool:
    """Operators with state stay, and so do custom ones, which may have side effects."""
    before, nodes = len(graph), graph.nodes
    remove_dead(
        graph, nodes, also=[each for each in nodes if each.is_custom and is_repeatable(each)]
    )
    return len(graph) != before
