"""Estimates how much faster or slower a run has made the model."""

from __future__ import annotations

from circlepass.analysis.work import usual_shape
from circlepass.ir import DYNAMIC, Model
from circlepass.ir.copying import copy_model
from circlepass.runtime.destination import fix_sizes
from circlepass.targets.target import Target

_NOTICEABLE = 1.2
"""A smaller rise is within the estimate's error."""


def estimated_times(model: Model, target: Target) -> list[float]:
    """The time of each signature of a model with settled shapes. Empty if one is unknown."""
    if model.frozen or any(node.is_custom or node.op == "WHILE" for node in model.nodes()):
        return []
    if any(DYNAMIC in v.dims for graph in model.entry_graphs for v in graph.inputs):
        # Inner sizes may be products of the inputs', so they have to follow from those.
        model = copy_model(model)
        for graph in model.entry_graphs:
            fix_sizes(graph, map(usual_shape, graph.inputs))
    results = (v for graph in model.entry_graphs for node in graph.nodes for v in node.outputs)
    if any(value.static_shape is None for value in results):
        return []
    return [target.cost.total(graph.nodes) for graph in model.entry_graphs]


def slowdown(speedups: list[float], target: Target, passes: list[str]) -> list[str]:
    """A sentence, if the named `passes` have made any signature slower."""
    if not passes or (ratio := 1 / min(speedups, default=1)) < _NOTICEABLE:
        return []
    return [
        f"Warning: after {', '.join(passes)} the model is an estimated {ratio:.1f} times slower on "
        f"{target.name}. `circlepass bench` measures it."
    ]
