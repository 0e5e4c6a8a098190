"""Compares a runtime's integer kernels, and the CPU's, with the float reference."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from circlepass.errors import MismatchError
from circlepass.formats import tensor_numbers
from circlepass.ir import Array, Graph, Model, Node, Value
from circlepass.ir.constants import is_unpacked
from circlepass.ir.copying import Copier, model_of
from circlepass.ops import RECURRENT
from circlepass.runtime.child import OutOfTime, RunFailure
from circlepass.runtime.destination import deploy, fix_sizes
from circlepass.runtime.inputs import entries
from circlepass.runtime.trials import Results, Runner, Trial
from circlepass.verify.device.culprit import Bench
from circlepass.verify.metrics.comparable import as_stored
from circlepass.verify.quantized.distance import (
    SECOND_LOOK,
    Baseline,
    Distances,
    trial_count,
    varied,
    worst_of,
)
from circlepass.verify.quantized.float_reference import integer_values, is_int_activation

_OBSERVED_TRIALS = 6


def shipped_distances(bench: Bench, model: Model, first: Sequence[Array]) -> Distances | None:
    """Measure the output nearest to its limit, on inputs like `first`. None is inconclusive.

    Raises MismatchError if an output or an operator is further off than rounding explains.
    """
    if any(node.op in RECURRENT for node in model.nodes()):
        return None  # The float reference would round as the CPU's own cell does.
    reference = as_stored(model, "litert")
    quantized, main = integer_values(model.main), entries(reference)[:1]
    for count in (trial_count(model), SECOND_LOOK * trial_count(model)):
        try:
            baseline = Baseline(bench.cpu, reference, main, partial(varied, first=first), count)
        except OutOfTime:
            raise
        except RunFailure:
            return None
        _, distances = _measured(bench, model, baseline)
        worst = worst_of(d for n, d in distances.items() if model.main.outputs[n] in quantized)
        if worst is None or not worst.needs_second_look:
            break
    if not baseline.results:
        return None if worst is None or worst.is_too_far else worst
    where = f"in {bench.destination.runtime}"
    # A deep model's own noise hides a fault, so each operator also runs alone.
    if fault := _first_fault(bench, reference, [*baseline.exact][:_OBSERVED_TRIALS]):
        raise MismatchError(f"{where} the result is not that of the CPU: {fault}")
    if worst is not None and worst.is_too_far:
        raise MismatchError(f"{where} an output {worst}, and no one operator accounts for that")
    return worst if worst is not None and worst.is_conclusive else None


def _measured(
    bench: Bench, model: Model, baseline: Baseline
) -> tuple[Results, dict[int, Distances]]:
    """The runtime's results, and for each output its distance beside the CPU's larger one."""
    run = deploy(bench.destination, model, [trial.inputs for trial in baseline.exact])
    found = {
        trial: [
            new.reshape(old.shape) if new.size == old.size else new
            for old, new in zip(exact, results, strict=True)
        ]
        for (trial, exact), results in zip(baseline.exact.items(), run.results, strict=True)
    }
    cpu = [baseline.deviations(each) for each in baseline.results.values()]
    return found, {
        place[1]: min(
            (Distances.between(each.get(place), after) for each in cpu or [{}]),
            key=lambda each: each.severity,
        )
        for place, after in baseline.deviations(found).items()
    }


def _first_fault(bench: Bench, model: Model, trials: Sequence[Trial]) -> str | None:
    """Run each quantized operator on the CPU's own values. One step of error is no fault."""
    numbers = tensor_numbers(model.main)
    nodes = [node for node in model.main.nodes if _can_run_alone(node)]
    wanted = {numbers[value] for node in nodes for value in _computed_inputs(node)}
    seen = Runner(bench.cpu, model, entries(model)).observe(dict.fromkeys(trials, wanted))
    nodes = [n for n in nodes if all(numbers[v] in seen[0] for v in _computed_inputs(n))]
    if not nodes:
        return None
    draws = [[each[numbers[v]] for n in nodes for v in _computed_inputs(n)] for each in seen]
    apart = model_of(_side_by_side(nodes))
    fix_sizes(apart.main, [array.shape for array in draws[0]])
    try:
        baseline = Baseline(bench.cpu, apart, entries(apart), lambda _: draws, len(draws))
        found, distances = _measured(bench, apart, baseline)
    except OutOfTime:
        raise
    except RunFailure:
        return None  # A cut can make a form that one of the two refuses.
    for output, node in enumerate(each for each in nodes for _ in each.outputs):
        if baseline.results and output in distances and distances[output].is_too_far:
            steps = min(
                max(_steps(cpu[trial][output], found[trial][output]) for trial in found)
                for cpu in baseline.results.values()
            )
            if steps > 1:
                place = f"the {node.kind} that gives {node.output.name!r}"
                return f"the first to differ is {place}, which {distances[output]}"
    return None


def _steps(old: Array, new: Array) -> float:
    if old.shape != new.shape:
        return np.inf
    return float(np.abs(old.astype(np.float64) - new).max(initial=0))


def _computed_inputs(node: Node) -> list[Value]:
    return [value for value in dict.fromkeys(node.inputs) if value and value.buffer is None]


def _can_run_alone(node: Node) -> bool:
    is_packed = any(map(is_unpacked, _computed_inputs(node)))
    is_plain = node.is_pure and not node.subgraphs and not is_packed
    return is_plain and all(map(is_int_activation, node.outputs)) and bool(_computed_inputs(node))


def _side_by_side(nodes: Sequence[Node]) -> Graph:
    """Build a graph in which each node has inputs and outputs of its own."""
    copies = [Copier().node(node) for node in nodes]
    inputs = [value for node in copies for value in _computed_inputs(node)]
    return Graph(inputs, [value for node in copies for value in node.outputs], copies)
