"""Names the rewrite that made a model wrong."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Protocol

from circlepass.errors import MismatchError


class RewriteRecord(Protocol):
    """The verifier knows where a rewrite is, and never how it works."""

    number: int
    pass_name: str
    tensor: str | None
    lossy: str | None


class WrongRewrite(MismatchError):
    """A mismatch whose cause is known."""

    number: int
    """The rewrite at fault, counted from 1."""


def described(step: RewriteRecord) -> str:
    where = "" if step.tensor is None else f" at tensor {step.tensor!r}"
    return f"rewrite {step.number}, by {step.pass_name}{where}"


def blame(step: RewriteRecord, message: str) -> WrongRewrite:
    error = WrongRewrite(message)
    error.number = step.number
    return error


def traced(
    symptom: Exception,
    steps: Sequence[RewriteRecord],
    is_wrong_after: Callable[[RewriteRecord], bool],
) -> MismatchError:
    """Return an error for `symptom` that names the first step after which the model is wrong."""
    for step in steps[bisect_left(steps, True, key=is_wrong_after) :]:
        return blame(step, f"{symptom}; the first cause is {described(step)}")
    return MismatchError(str(symptom))
