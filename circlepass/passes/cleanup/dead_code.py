"""What the input file holds and never uses. What a rewrite leaves unused goes at once anyway."""

from __future__ import annotations

from circlepass.graph import Graph, Model
from circlepass.passes.cleanup.common_subexpressions import is_repeatable
from circlepass.rewrite import Edit, Pass
from circlepass.rewrite.surgery import remove_dead


class DeadCode(Edit):
    def apply(self, model: Model) -> bool:
        changed = [graph for graph in model.graphs if _prune(graph)]
        if model.spare:
            model.spare = []
            changed.append(model.main)  # Metadata that counts buffers has to be renumbered.
        for graph in changed:
            graph.changed = True
        return bool(changed)


def _prune(graph: Graph) -> bool:
    """Operators with state stay, and so do custom ones, which may have side effects."""
    before, nodes = (len(graph), len(graph.spare)), graph.nodes
    remove_dead(
        graph, nodes, also=[each for each in nodes if each.is_custom and is_repeatable(each)]
    )
    graph.spare = [value for value in graph.spare if value.pinned]
    return (len(graph), len(graph.spare)) != before


PASSES = [
    Pass(
        "remove_dead_code",
        "Remove the operators, tensors and buffers on which no output depends.",
        DeadCode,
    ),
]
