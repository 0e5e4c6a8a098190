"""Verifies one model against another, with no knowledge of how it was made."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from circlepass.errors import MismatchError
from circlepass.ir import Model
from circlepass.runtime.child import DESTINATIONS, Child, OutOfTime, RunFailure, reference_runtime
from circlepass.runtime.samples import InputSource, Picked, picked_samples
from circlepass.verify.device.shipping import check_shipped, judging_child
from circlepass.verify.model.alignment import Evidence
from circlepass.verify.model.differences import Differences
from circlepass.verify.model.interfaces import compare_interfaces, narrowed
from circlepass.verify.model.whole import Pair, WholeRun
from circlepass.verify.quantized.requantized import judge_by_reference, rounded_places
from circlepass.verify.regions.judge import Judge
from circlepass.verify.verdict import Verification, count_regions, rest_on_regions


def verify_models(
    first: Model,
    second: Model,
    runtime: str | None = None,
    inputs: InputSource | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Verification:
    """Raise MismatchError, with the first tensor at which the two part, if they differ."""
    reference = reference_runtime(runtime)
    losses = compare_interfaces(first, second).losses
    first, second = narrowed(first, second)
    given = picked_samples(inputs, first)
    with judging_child(first, reference, runtime) as child:
        child.start()
        progress("Running the whole models")
        try:
            pair, judge = Pair(first, second, child.runtime), Judge(child, first.format, progress)
            result, evidence = _compared(child, pair, given, judge)
        except RunFailure as failure:
            return Verification("not_verified", notes=[f"The model does not run: {failure}"])
        count_regions(result, evidence.findings)
        result.notes += list(dict.fromkeys(evidence.inconclusive))
        result.warnings += [f"The interface is narrower: {each}." for each in losses]
        result.warnings += evidence.warnings
        if evidence.inconclusive:
            result.status = "partly_verified"
        if runtime in DESTINATIONS:
            check_shipped(result, child, second, runtime, given, progress)
    return result


def _compared(
    child: Child, pair: Pair, given: Picked, judge: Judge
) -> tuple[Verification, Evidence]:
    is_integer = bool(rounded_places(pair))
    try:
        whole = WholeRun(child, pair, given)
    except RunFailure as failure:
        if isinstance(failure, OutOfTime) or not is_integer:
            raise
        evidence = Differences(pair, None, judge, may_requantize=True).explained()
        if not evidence.findings:
            raise
        return _without_original(child, pair, given, evidence, failure), evidence
    if whole.failure:
        raise MismatchError(whole.failure)
    evidence = Differences(pair, whole, judge, may_requantize=is_integer).explained()
    result = whole.summary(evidence.findings)
    if evidence.requantizes:
        result = judge_by_reference(child, pair, given, result, evidence.findings)
    result.note_movement(whole.movement)
    return result, evidence


def _without_original(
    child: Child, pair: Pair, given: Picked, evidence: Evidence, failure: RunFailure
) -> Verification:
    """An integer model for an NPU may hold operators that no CPU runs, before and after."""
    if evidence.requantizes:
        with suppress(RunFailure):
            return judge_by_reference(child, pair, given, None, evidence.findings)
    note = f"The whole model does not run: {failure}"
    result = Verification("verified", None, child.runtime, notes=[note])
    rest_on_regions(result, evidence.findings)
    return result
