"""Verifies one model against another, with no knowledge of how it was made."""

from __future__ import annotations

from collections.abc import Callable

from circlepass.errors import MismatchError
from circlepass.ir import Model
from circlepass.runtime.child import DESTINATIONS, Child, RunFailure, reference_runtime
from circlepass.runtime.given import InputSource, given_inputs
from circlepass.verify.differences import Differences
from circlepass.verify.interfaces import compare_interfaces, narrowed
from circlepass.verify.regions import Judge
from circlepass.verify.shipping import check_shipped
from circlepass.verify.verdict import Verification
from circlepass.verify.whole import Twins, WholeRun


def verify_models(
    first: Model,
    second: Model,
    runtime: str | None = None,
    inputs: InputSource | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Verification:
    """Raise MismatchError, with the first tensor at which the two part, if they differ."""
    asked, runtime = runtime, reference_runtime(runtime)
    losses = compare_interfaces(first, second).losses
    first, second = narrowed(first, second)
    given = given_inputs(inputs, first)
    with Child(runtime) as child:
        child.start()
        progress("Running the whole models")
        twins = Twins(first, second, runtime)
        try:
            whole = WholeRun(child, twins, given)
            if whole.failure:
                raise MismatchError(whole.failure)
            evidence = Differences(twins, whole, Judge(child, first.format, progress)).explained()
        except RunFailure as failure:
            return Verification("not_verified", notes=[f"The model does not run: {failure}"])
        result = whole.summary(evidence.findings)
        result.regions_checked = len(evidence.findings)
        result.notes += list(dict.fromkeys(evidence.doubts))
        result.warnings += [f"The interface is narrower: {each}." for each in losses]
        result.warnings += evidence.warnings
        if evidence.doubts:
            result.status = "partly_verified"
        if asked in DESTINATIONS:
            check_shipped(result, child, second, asked, given, progress)
    return result
