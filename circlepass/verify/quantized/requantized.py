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
    TwinRun,
    most_strained,
    runnable_inputs,
    varied,
)
from circlepass.verify.quantized.float_reference import on_codes
from circlepass.verify.regions.finding import DROWNED, UNREACHED, Finding
from circlepass.verify.verdict import Verification, rest_on_regions

_BATCH = 12


def near_twin(
    child: Child,
    models: Sequence[Model],
    all_codes: Sequence[Sequence[Array]] = (),
    source: Model | None = None,
) -> Finding:
    """Judge a region on `all_codes`, on what `source` gives, or else on any inputs."""
    draws: Draws = (lambda _: all_codes) if all_codes else varied
    if source is not None:
        draws = partial(_results_of, child, source)
    try:
        run = TwinRun(child, models, [*map(entries, models)], draws, len(all_codes))
    except OutOfTime:
        raise
    except OnlyFirstRuns as failure:
        return Finding(fault=f"cannot be computed ({failure})")
    except RunFailure as failure:
        if all_codes:  # A root refuses negative numbers.
            return near_twin(child, models)
        return Finding(doubt=f"its region does not run: {failure}")
    worst = most_strained(run.distances.values())
    if worst is not None and worst.is_too_far:
        return Finding(fault=str(worst))
    if len(run.distances) < len(models[0].main.outputs):
        return Finding(doubt=UNREACHED)
    if not all(each.is_telling for each in run.distances.values()):
        return Finding(doubt=DROWNED)
    is_proof = bool(all_codes) and run.trials == len(all_codes) * len(run.kernels)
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
        for number, way in enumerate(pair.ways[0])
        for coded in [on_codes(way.graph)]
        for output, value in enumerate(way.outputs.values())
        if value in coded
    }


def judge_by_twin(
    child: Child,
    pair: Pair,
    given: Picked,
    result: Verification | None,
    findings: Sequence[Finding],
) -> Verification:
    """Judge the whole models. `result` is what their own runs showed, if the first one runs.

    Raises MismatchError if the second is too far off, and RunFailure if nothing runs.
    """

    def draws(way: Entry) -> Iterator[Sequence[Array]]:
        if samples := given.get(way.signature):
            first, *others = like_first([[each[key] for key in way.inputs] for each in samples])
            return chain(others, varied(way, first))
        like = runnable_inputs(child, pair.models[0], way) if way.is_dynamic else ()
        return varied(way, like=like)

    try:
        run = TwinRun(child, pair.models, pair.ways, draws)
    except OnlyFirstRuns as failure:
        raise MismatchError(f"only the first model runs: {failure}") from None
    places = rounded_places(pair)
    distances = {place: each for place, each in run.distances.items() if place in places}
    for (number, output), each in distances.items():
        if each.is_too_far:
            name = [*pair.ways[0][number].outputs.values()][output].name or output
            raise MismatchError(f"output {name!r} {each}")
    if result is None:
        note = (
            f"The original does not run, and counts as {UNRUNNABLE} away from its float reference."
        )
        result = Verification("verified", None, child.runtime, run.kernels, notes=[note])
        rest_on_regions(result, findings)
    result.trials += run.trials
    if worst := most_strained(each for each in distances.values() if each.is_telling):
        result.method = "float_twin"
        result.twin_distance_before, result.twin_distance_after = worst
    else:
        result.notes.append(
            "The model's own rounding errors are larger than the effect of its inputs."
        )
        rest_on_regions(result, findings)
    return result
