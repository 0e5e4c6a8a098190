"""Tells when a result for the GPU accelerator no longer starts in Android's older delegate.

The guards keep that delegate working if it ran most of the model. Else the named target wins.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from circlepass.ir import Model
from circlepass.rewrite.guards.partitions import Partitions
from circlepass.rewrite.patch import Context
from circlepass.targets.gpu.delegate import Delegate
from circlepass.targets.target import Target


def start_failures(model: Model, target: Target) -> dict[str, str | None]:
    """For each backend of the older delegates, what stops it on `model`, if anything does."""
    if not isinstance(target, Delegate) or model.frozen or not len(model.main):
        return {}
    found: dict[str, str | None] = {}
    for runtime in target.secondary_targets:
        if isinstance(runtime, Delegate):
            partitions = Partitions(Context(model, model.main, target), runtime)
            found |= {each.name: partitions.failure(each) for each in runtime.backends}
    return found


def new_failures(
    before: Mapping[str, str | None], after: Mapping[str, str | None]
) -> Iterator[str]:
    for name, failure in after.items():
        if failure and name in before and before[name] is None:
            yield (
                f"{name} started with the input, and will fail on the result's {failure}. "
                "For an app that uses it, as MediaPipe does, name no target."
            )
