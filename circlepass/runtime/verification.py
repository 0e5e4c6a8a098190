"""Decides whether a rewritten model computes what the original did."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from circlepass.errors import MismatchError
from circlepass.graph import Model
from circlepass.runtime.child import Child, RunFailure, check_runtime
from circlepass.runtime.comparison import Comparison, Difference
from circlepass.runtime.given import Given, InputSource, given_inputs
from circlepass.runtime.history import History, Step, named
from circlepass.runtime.inputs import entries
from circlepass.runtime.interfaces import interface_change, narrower
from circlepass.runtime.regions import RegionChecks, check_regions

Status = Literal["verified", "partly_verified", "not_verified", "unchanged", "skipped"]


@dataclass
class Verification:
    """Only checks that really ran are told here."""

    status: Status
    method: Literal["whole_model", "regions"] | None = None
    runtime: str | None = None
    kernels: list[str] = field(default_factory=list)
    signatures: list[str] = field(default_factory=list)
    trials: int = 0
    regions_checked: int = 0
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    tolerance: float | None = None
    notes: list[str] = field(default_factory=list)


def verify_models(
    first: Model, second: Model, runtime: str, inputs: InputSource | None
) -> Verification:
    """Raise MismatchError, with the first tensor at which the two part, if they differ."""
    check_runtime(runtime)
    given = given_inputs(inputs, narrower(first, second))
    if problem := interface_change(first, second):
        raise MismatchError(f"the interfaces differ: {problem}")
    with Child(runtime) as child:
        try:
            comparison = Comparison(child, first, given, shapes_from=narrower(first, second))
            difference = comparison.against(second)
            if difference.failure is not None:
                raise MismatchError(f"only the first model runs: {difference.failure}")
            if comparison.unexplained(difference):
                names = [v.name or "" for node in first.nodes() for v in node.outputs]
                probed = Comparison(child, first, given, names, narrower(first, second))
                parted = probed.unexplained(probed.against(second))
                where = f"; they first part at {probed.name_of(parted[0][0])!r}" if parted else ""
                raise MismatchError(comparison.describe(difference) + where)
        except RunFailure as failure:
            return Verification("not_verified", notes=[f"The model does not run: {failure}"])
        return _summary(child, comparison, difference, first)


def verify_rewrites(
    before: Model, after: Model, history: History, child: Child, given: Given
) -> Verification:
    """Raise MismatchError, with the first rewrite that causes it, if the results differ."""
    return _Verifier(child, before, after, history).verify(given)


class _Verifier:
    def __init__(self, child: Child, before: Model, after: Model, history: History) -> None:
        self._child, self._before, self._after, self._history = child, before, after, history
        self._lossy = sorted({step.pass_name for step in history.steps if step.lossy})

    def verify(self, given: Given) -> Verification:
        if problem := interface_change(self._before, self._after):
            if not self._lossy:
                raise MismatchError(f"the interface changed: {problem}")
            return self._by_regions(f"The whole models cannot be compared: {problem}.")
        # A replaced tensor keeps its name, so each rewrite is also seen where it happens.
        probes = [] if self._lossy else [step.tensor or "" for step in self._history.steps]
        try:
            comparison = Comparison(self._child, self._before, given, probes, self._after)
            difference = comparison.against(self._after)
            is_wrong = comparison.rejects(difference)
            if is_wrong and self._lossy and difference.failure is None:
                return self._by_regions(
                    f"With the lossy {', '.join(self._lossy)}, the outputs move by up to "
                    f"{difference.largest.absolute:.2g}. Whether that is acceptable is not checked."
                )
            if is_wrong:
                raise self._blame(comparison, difference)
        except RunFailure as failure:
            return self._by_regions(f"The whole model does not run: {failure}")
        result = _summary(self._child, comparison, difference, self._before)
        if self._lossy:
            result.notes.append(
                f"The lossy {', '.join(self._lossy)} kept the outputs on these inputs; "
                "on others it may not."
            )
        # Noise can hide a fault, and a branch or a signature may not have run at all.
        everywhere = bool(difference.beyond) or result.status == "partly_verified"
        steps = [step for step in self._history.steps if everywhere or not step.is_in_entry_graph]
        result.regions_checked = self._check_regions(steps).count
        return result

    def _blame(self, comparison: Comparison, difference: Difference) -> MismatchError:
        def is_wrong(step: Step) -> bool:
            found = comparison.against(self._history.model_after(step.number))
            return found.failure is not None if self._lossy else comparison.rejects(found)

        steps = self._history.steps
        first = bisect_left(steps, True, key=is_wrong)
        cause = f"; the first cause is {named(steps[first])}" if first < len(steps) else ""
        return MismatchError(comparison.describe(difference) + cause)

    def _by_regions(self, why: str) -> Verification:
        checks, total = self._check_regions(self._history.steps), len(self._history.steps)
        gaps = [f"{name} is not verified: {reason}" for name, reason in checks.unchecked.items()]
        if not checks.count:
            return Verification("not_verified", notes=[why, *gaps])
        return Verification(
            "verified" if checks.count == total else "partly_verified",
            "regions",
            self._child.runtime,
            sorted(checks.kernels),
            regions_checked=checks.count,
            max_abs_error=checks.largest.absolute,
            max_rel_error=checks.largest.relative,
            tolerance=checks.tolerance,
            notes=[why, f"{checks.count} of {total} rewrites were checked alone.", *gaps],
        )

    def _check_regions(self, steps: Sequence[Step]) -> RegionChecks:
        return check_regions(self._child, self._history, steps, self._before.format)


def _summary(
    child: Child, comparison: Comparison, difference: Difference, model: Model
) -> Verification:
    notes = [f"Not run with {what}: {why}" for what, why in comparison.skipped.items()]
    if difference.largest.relative > comparison.tolerance:
        notes.append(
            "The model magnifies rounding. The error is past the tolerance, but within what "
            "the original shows when its own numbers are rounded differently."
        )
    ran = comparison.signatures
    keys = [
        s.key or "" for s in model.signatures if (None if s.graph is model.main else s.key) in ran
    ]
    return Verification(
        "verified" if len(ran) == len(entries(model)) else "partly_verified",
        "whole_model",
        child.runtime,
        list(comparison.trials),
        signatures=keys,
        trials=sum(map(len, comparison.trials.values())),
        max_abs_error=difference.largest.absolute,
        max_rel_error=difference.largest.relative,
        tolerance=comparison.tolerance,
        notes=notes,
    )
