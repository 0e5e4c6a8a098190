"""Verifies one bundle against another, member by member."""

from __future__ import annotations

from collections.abc import Callable

from circlepass.errors import MismatchError, UsageError
from circlepass.formats import Bundle
from circlepass.ir import Model
from circlepass.runtime.samples import InputSource
from circlepass.verify.models import verify_models
from circlepass.verify.verdict import Verification, together


def verify_files(
    first: Model | Bundle,
    second: Model | Bundle,
    runtime: str | None,
    inputs: InputSource | None,
    progress: Callable[[str], None] = lambda _: None,
) -> Verification:
    if isinstance(first, Model) and isinstance(second, Model):
        return verify_models(first, second, runtime, inputs, progress)
    if isinstance(first, Model) or isinstance(second, Model):
        raise UsageError("a bundle can be compared only with a bundle")
    ours, theirs = (sorted(each.leaves(), key=lambda m: m.name) for each in (first, second))
    if [(m.name, m.is_model) for m in ours] != [(m.name, m.is_model) for m in theirs]:
        raise MismatchError("the bundles do not have the same members")
    if first.trailer.data != second.trailer.data:
        raise MismatchError("the bytes after the bundles' ends differ")
    if inputs is not None and sum(each.is_model for each in ours) > 1:
        raise UsageError("inputs are for one model, and the bundle holds several")
    results = []
    for a, b in zip(ours, theirs, strict=True):
        try:
            if a.is_model:
                result = verify_models(a.model(), b.model(), runtime, inputs, progress)
                results.append((a.name, result))
            elif a.source.data != b.source.data:
                raise MismatchError("its bytes differ")
        except MismatchError as error:
            raise MismatchError(f"{a.name}: {error}") from None
    return (
        together(results) if results else Verification("not_verified", notes=["It has no model."])
    )
