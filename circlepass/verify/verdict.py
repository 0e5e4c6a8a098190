"""What a check showed. Only checks that really ran are told here."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from circlepass.errors import MismatchError
from circlepass.verify.closeness import largest
from circlepass.verify.regions import Finding

Status = Literal["verified", "partly_verified", "not_verified", "unchanged", "skipped"]


@dataclass
class Verification:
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
    warnings: list[str] = field(default_factory=list)


def rest_on_regions(result: Verification, findings: Sequence[Finding]) -> None:
    """Give the regions' figures, where the whole model has none that mean anything."""
    result.method = "regions"
    result.kernels = sorted({*result.kernels, *(k for each in findings for k in each.kernels)})
    result.max_rel_error, result.max_abs_error = largest(each.error for each in findings)
    result.tolerance = max([Finding().tolerance, *(each.tolerance for each in findings)])


def together(results: Mapping[str, Verification]) -> Verification:
    """For the models of a bundle, by name."""
    changed = [each for each in results.values() if each.status != "unchanged"]
    statuses: set[Status] = {each.status for each in changed} or {"unchanged"}
    total = Verification("partly_verified" if len(statuses) > 1 else statuses.pop())
    for name, each in results.items():
        total.notes += [f"{name}: {note}" for note in each.notes]
        total.warnings += [f"{name}: {warning}" for warning in each.warnings]
    if ran := [each for each in changed if each.method]:
        total.method = "regions" if any(each.method == "regions" for each in ran) else "whole_model"
        total.runtime = ran[0].runtime
        total.kernels = sorted({kernels for each in ran for kernels in each.kernels})
        total.signatures = [key for each in ran for key in each.signatures]
        total.trials = sum(each.trials for each in ran)
        total.regions_checked = sum(each.regions_checked for each in ran)
        for figure in ("max_abs_error", "max_rel_error", "tolerance"):
            setattr(total, figure, max(getattr(each, figure) for each in ran))
    return total


def require_proof(result: Verification) -> None:
    """What `strict` asks for."""
    if result.status not in ("verified", "unchanged"):
        why = " ".join(result.notes) or "The check was turned off."
        raise MismatchError(f"strict, and the result is {result.status}. {why}")
    if result.warnings:
        raise MismatchError(f"strict, and there is a warning. {' '.join(result.warnings)}")
