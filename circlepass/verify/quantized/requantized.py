"""Judges regions and whole models whose integers are requantized, against the float reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice

from circlepass.errors import MismatchError
from circlepass.ir import Array, Model
from circlepass.runtime.child import Child, OutOfTime, RunFailure
from circlepass.runtime.inputs import Entry, entries
from circlepass.runtime.samples import Picked, like_first
from circlepass.runtime.trials import Runner, Trial
from circlepass.verify.model.whole import Pair
from circlepass.verify.quantized.distance import (
    UNRUNNABLE,
    Draws,
    OnlyFirstRuns,
    Place,
    ReferenceRun,
    runnable_inputs,
    varied,
    worst_of,
)
from circlepass.verify.quantized.float_reference import integer_values
from circlepass.verify.regions.finding import HIDDEN_BY_ROUNDING, UNREACHED, Finding
from circlepass.verify.verdict import Verification, rest_on_regions

_BATCH = 12


def near_reference(
    child: Child,
    models: Sequence[Model],
    exhaustive: Sequence[Sequence[Array]] = (),
    source: Model | None = None,
) -> Finding:
    """Judge a region on `exhaustive`, on what `source` gives, or else on any inputs."""
    draws: Draws = (lambda _: exhaustive) if exhaustive else varied
    if source is not None:
        draws = partial(_results_of, child, source)
    try:
        run = ReferenceRun(child, models, [*map(entries, models)], draws, len(exhaustive))
    except OutOfTime:
        raise
    except OnlyFirstRuns as failure:
        return Finding(fault=f"cannot be computed ({failure})")
    except RunFailure as failure:
        if exhaustive:  # A root refuses negative numbers.
            return near_reference(child, models)
        return Finding(inconclusive=f"its region does not run: {failure}")
    worst = worst_of(run.distances.values())
    if worst is not None and worst.is_too_far:
        return Finding(fault=str(worst))
    if len(run.distances) < len(models[0].main.outputs):
        return Finding(inconclusive=UNREACHED)
    if not all(each.is_conclusive for each in run.distances.values()):
        return Finding(inconclusive=HIDDEN_BY_ROUNDING)
    is_proof = bool(exhaustive) and run.trials == len(exhaustive) * len(run.kernels)
    return Finding(kernels=tuple(run.kernels), distances=worst, is_proof=is_proof)


def _results_of(child: Child, source: Model, _: Entry) -> Iterator[Sequence[Array]]:
    runner, draws = Runner(child, source, entries(source)), varied(entries(source)[0])
    while True:
        trials = (Trial(0, each) for each in islice(draws, _BATCH))
        yield from runner.search(child.kernels[0], [trials], _BATCH)[0].values()


def rounded_places(pair: Pair) -> set[Place]:
    """The outputs that integer arithmetic has a part in."""
    return {
        (number, output)
        for number, entry in enumerate(pair.entry_points[0])
        for quantized in [integer_values(entry.graph)]
        for output, value in enumerate(entry.outputs.values())
        if value in quantized
    }


def judge_by_reference(
    child: Child,
    pair: Pair,
    given: Picked,
    result: Verification | None,
    findings: Sequence[Finding],
) -> Verification:
    """Judge the whole models. `result` is what their own runs showed, if the first one runs.

    Raises MismatchError if the second is too far off, and RunFailure if nothing runs.
    """

    def draws(entry: Entry) -> Iterator[Sequence[Array]]:
        if samples := given.get(entry.signature):
            first, *others = like_first([[each[key] for key in entry.inputs] for each in samples])
            return chain(others, varied(entry, first))
        like = runnable_inputs(child, pair.models[0], entry) if entry.is_dynamic else ()
        return varied(entry, like=like)

    try:
        run = ReferenceRun(child, pair.models, pair.entry_points, draws)
    except OnlyFirstRuns as failure:
        raise MismatchError(f"only the first model runs: {failure}") from None
    places = rounded_places(pair)
    distances = {place: each for place, each in run.distances.items() if place in places}
    for (number, output), each in distances.items():
        if each.is_too_far:
            name = [*pair.entry_points[0][number].outputs.values()][output].name or output
            raise MismatchError(f"output {name!r} {each}")
    if result is None:
        note = (
            f"The original does not run, and counts as {UNRUNNABLE} away from its float reference."
        )
        result = Verification("verified", None, child.runtime, run.kernels, notes=[note])
        rest_on_regions(result, findings)
    result.trials += run.trials
    if worst := worst_of(each for each in distances.values() if each.is_conclusive):
        result.method = "float_twin"
        result.twin_distance_before, result.twin_distance_after = worst
    else:
        result.notes.append(
            "The model's own rounding errors are larger than the effect of its inputs."
        )
        rest_on_regions(result, findings)
    return result
