"""The verdict of a verification. It reports only checks that really ran."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from circlepass.errors import MismatchError
from circlepass.verify.metrics.closeness import TOLERANCE, Movement, furthest, largest
from circlepass.verify.quantized.distance import Distances, worst_of
from circlepass.verify.regions.finding import Finding
from circlepass.wording import by_name, counted

Status = Literal["verified", "partly_verified", "not_verified", "unchanged", "skipped"]
_METHODS = "whole_model", "float_twin", "regions"


@dataclass
class Verification:
    status: Status
    method: Literal["whole_model", "regions", "float_twin"] | None = None
    runtime: str | None = None
    kernels: list[str] = field(default_factory=list)
    signatures: list[str] = field(default_factory=list)
    trials: int = 0
    regions_checked: int = 0
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    tolerance: float | None = None
    twin_distance_before: float | None = None
    twin_distance_after: float | None = None
    regions_proved: int = 0
    output_change: float | None = None
    """The most that an element of an output moved, between the files as they are."""
    changed_share: float | None = None
    """The largest share of one output's elements that moved by more than rounding."""
    quantized_change: float | None = None
    """`output_change` over the quantized outputs alone, in steps."""
    unquantized_change: float | None = None
    """`output_change` over the other outputs alone."""
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """The passes of the default rewrites that failed their check. Each has a warning too."""
    fails_in: str | None = None
    """The destination, if the result was tried there and does not run. It has a warning too."""
    wrong_in: str | None = None
    """The destination, if the result gives wrong values there, as the original does."""

    def note_movement(self, movement: Movement | None) -> None:
        figures = movement or (None, None, None, None)
        self.output_change, self.changed_share = figures[:2]
        self.quantized_change, self.unquantized_change = figures[2:]

    def add_check(
        self, runtime: str, kernels: Sequence[str], trials: int, is_whole: bool = True
    ) -> None:
        """Count a later step, whose results were equal with these `kernels`."""
        if self.status == "unchanged":
            self.status = "verified" if kernels else "not_verified"
            self.note_movement(Movement(0, 0, 0, 0) if kernels else None)
        if kernels and self.method is None:
            self.method, self.runtime = "whole_model", self.runtime or runtime
            self.max_abs_error, self.max_rel_error, self.tolerance = 0, 0, TOLERANCE
        self.kernels, self.trials = sorted({*self.kernels, *kernels}), self.trials + trials
        if not is_whole and self.status == "verified":
            self.status = "partly_verified"

    def movement(self) -> Movement:
        units = self.quantized_change, self.unquantized_change
        return Movement(*(each or 0 for each in (self.output_change, self.changed_share, *units)))


def rest_on_regions(result: Verification, findings: Sequence[Finding]) -> None:
    """Give the regions' figures, where the whole model has none that mean anything."""
    result.method = "regions"
    result.kernels = sorted({*result.kernels, *(k for each in findings for k in each.kernels)})
    result.max_rel_error, absolute = largest(each.error for each in findings)
    result.max_abs_error = max(absolute, result.max_abs_error or 0)
    result.tolerance = max([Finding().tolerance, *(each.tolerance for each in findings)])


def count_regions(result: Verification, findings: Sequence[Finding]) -> None:
    result.regions_checked = len(findings)
    result.regions_proved = sum(each.is_proof for each in findings)
    if result.regions_proved:
        proved = counted(result.regions_proved, "region")
        result.notes.append(
            f"{proved} of one integer tensor ran on every quantized value, which is a proof."
        )
    if worst := worst_of(each.distances for each in findings):
        rounding = counted(sum(each.distances is not None for each in findings), "region")
        result.notes.append(
            f"Integers are requantized in {rounding}. The one nearest to its limit goes from "
            f"{worst.before:.2g} to {worst.after:.2g} away from its float reference."
        )
        if result.method != "float_twin":
            result.twin_distance_before, result.twin_distance_after = worst


def _distances(result: Verification) -> Distances | None:
    before, after = result.twin_distance_before, result.twin_distance_after
    return None if before is None or after is None else Distances(before, after)


def together(results: Sequence[tuple[str, Verification]]) -> Verification:
    """The verdict on a bundle, from those on its models. Two of them may have one name."""
    changed = [each for _, each in results if each.status != "unchanged"]
    statuses: set[Status] = {each.status for each in changed} or {"unchanged"}
    total = Verification("partly_verified" if len(statuses) > 1 else statuses.pop())
    total.notes = by_name((name, note) for name, each in results for note in each.notes)
    total.warnings = by_name((name, text) for name, each in results for text in each.warnings)
    total.left_out = [name for _, each in results for name in each.left_out]
    total.fails_in = next((each.fails_in for _, each in results if each.fails_in), None)
    total.wrong_in = next((each.wrong_in for _, each in results if each.wrong_in), None)
    if ran := [each for each in changed if each.method]:
        total.method = max((each.method for each in ran), key=_METHODS.index)
        if worst := worst_of(map(_distances, ran)):
            total.twin_distance_before, total.twin_distance_after = worst
        total.regions_proved = sum(each.regions_proved for each in ran)
        total.runtime = ran[0].runtime
        total.kernels = sorted({kernels for each in ran for kernels in each.kernels})
        total.signatures = [key for each in ran for key in each.signatures]
        total.trials = sum(each.trials for each in ran)
        total.regions_checked = sum(each.regions_checked for each in ran)
        for figure in ("max_abs_error", "max_rel_error", "tolerance"):
            setattr(total, figure, max(getattr(each, figure) for each in ran))
    if all(each.output_change is not None for each in changed):
        total.note_movement(furthest(each.movement() for each in changed))
    return total


def require_proof(result: Verification) -> None:
    """Raise MismatchError unless the result meets `strict`."""
    if result.status not in ("verified", "unchanged"):
        why = " ".join(result.notes) or "The check was turned off."
        raise MismatchError(f"strict, and the result is {result.status}. {why}")
    if result.warnings:
        raise MismatchError(f"strict, and there is a warning. {' '.join(result.warnings)}")
