"""Tells when the passes that a user named make the model slower."""

from __future__ import annotations

from contextlib import suppress

from circlepass.ir import Model
from circlepass.ops import ShapeError, settle_shapes
from circlepass.targets.target import Target

_NOTICEABLE = 1.2
"""A smaller rise is within the estimate's error."""


def estimated_times(model: Model, target: Target) -> list[float]:
    """For each signature. Empty if the target cannot run the model, or its time is unknown."""
    if model.frozen or any(node.is_custom or not target.has(node.op) for node in model.nodes()):
        return []
    for graph in model.entry_graphs:
        with suppress(ShapeError):
            settle_shapes(graph)
    return [target.cost.total(graph.nodes) for graph in model.entry_graphs]


def slowdown(before: list[float], model: Model, target: Target, passes: list[str]) -> list[str]:
    """A sentence, if `passes` have made any signature slower than it was `before`."""
    after = estimated_times(model, target) if before and passes else []
    ratio = max((new / old for old, new in zip(before, after, strict=False) if old), default=1)
    if ratio < _NOTICEABLE:
        return []
    return [
        f"Warning: after {', '.join(passes)} the model is an estimated {ratio:.1f} times slower on "
        f"{target.name}. `circlepass bench` measures it."
    ]
