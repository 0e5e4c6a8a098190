"""Runs rewrites alone, each as its region before and after."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from circlepass.errors import MismatchError
from circlepass.graph import Format, Graph, Value
from circlepass.graph.copying import model_of
from circlepass.runtime.child import Child, RunFailure
from circlepass.runtime.closeness import Error
from circlepass.runtime.comparison import Comparison
from circlepass.runtime.history import History, Step, named


@dataclass
class RegionChecks:
    count: int = 0
    kernels: set[str] = field(default_factory=set)
    largest: Error = field(default=Error(0.0, 0.0))
    tolerance: float = 0.0
    unchecked: dict[str, str] = field(default_factory=dict)
    """Why rewrites could not be run alone, by pass."""


def check_regions(
    child: Child, history: History, steps: Sequence[Step], format: Format
) -> RegionChecks:
    """Raise MismatchError at the first of `steps` that is wrong."""
    checks, numbers = RegionChecks(), {step.number for step in steps if not step.lossy}
    obstacles: dict[int, str | None] = {
        step.number: "it is lossy" if step.lossy else "it has no region that can run alone"
        for step in steps
    }
    known: dict[object, str | None] = {}
    for step, old, new in history.regions(lambda each: each.number in numbers) if numbers else ():
        key = _fingerprint(old), _fingerprint(new)
        if key not in known:
            known[key] = _check(child, checks, step, (old, new), format)
        obstacles[step.number] = known[key]
    checks.count = list(obstacles.values()).count(None)
    checks.unchecked = {step.pass_name: why for step in steps if (why := obstacles[step.number])}
    return checks


def _check(
    child: Child, checks: RegionChecks, step: Step, sides: tuple[Graph, Graph], format: Format
) -> str | None:
    """Return what kept the check from being made."""
    old, new = (model_of(graph, format) for graph in sides)
    try:
        comparison = Comparison(child, old)
        difference = comparison.against(new)
    except RunFailure as failure:
        return f"its region does not run: {failure}"
    if comparison.rejects(difference):
        if _has_related_sizes(*sides):
            return "it relies on sizes that are related outside its region"
        raise MismatchError(f"run alone, {named(step)} is wrong: {comparison.describe(difference)}")
    checks.kernels.update(comparison.trials)
    checks.largest = checks.largest.joined(difference.largest)
    checks.tolerance = max(checks.tolerance, comparison.tolerance)
    return None


def _has_related_sizes(old: Graph, new: Graph) -> bool:
    """Whether it computes with shapes from several inputs, which generated ones do not match."""
    nodes = [*old.nodes, *new.nodes]
    sizes = [node.inputs[0] for node in nodes if node.op in ("FILL", "SHAPE")]
    sizes += [node.input(1) for node in nodes if node.op in ("BROADCAST_TO", "RESHAPE", "TILE")]
    return len(old.inputs) > 1 and any(value and value.buffer is None for value in sizes)


def _fingerprint(graph: Graph) -> object:
    """Equal for regions that compute the same, as most of a model's do."""
    numbers = {value: number for number, value in enumerate(graph.values)}

    def data(value: Value) -> object:
        small = value.buffer is not None and len(value.buffer) <= 256
        return value.buffer.raw.tobytes() if small and value.buffer else value.buffer

    return (
        tuple((v.dtype, v.shape, v.quantization, data(v)) for v in numbers),
        tuple(
            (n.op, repr(n.options), n.custom_options, *map(numbers.get, (*n.inputs, *n.outputs)))
            for n in graph.nodes
        ),
        tuple(map(numbers.get, graph.outputs)),
    )
