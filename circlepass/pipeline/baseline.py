"""Holds a result to what its input had: the operators on the accelerator, and the arena.

Guards judge each rewrite, but these two show only in the whole result. One that is worse is made
again with fewer rewrites, and in the end with none.
"""

from __future__ import annotations

from dataclasses import replace

from circlepass.errors import MismatchError
from circlepass.ir import Model
from circlepass.pipeline.history import History
from circlepass.report.placement import Placement
from circlepass.rewrite.guards.partitions import count_off_target
from circlepass.targets.micro.arena import arena_of
from circlepass.verify.device.memory_plan import prove_plan


class Baseline:
    """An input that does not run has nothing to lose, and a user who names a pass wants it."""

    def __init__(self, history: History, placement: Placement) -> None:
        job, target = history.job, placement.target
        self._history, self._needs_rewrites = history, placement.runs == "wrongly"
        self._on_cpu: int | None = None
        self.arena: int | None = None
        """The input's arena, where the result has to stay within it."""
        is_asked = job.stop_after is not None or any(p.is_requested for p in history.passes)
        is_judged = job.target is not None and not (is_asked or job.avoid or placement.malformed)
        if is_judged and placement.runs != "no":
            self._on_cpu = count_off_target(placement.model, target)
            has_arena = placement.runs == "yes" and target.backend.runtime == "micro"
            if has_arena and not job.conversion():
                self.arena = _proved_arena(placement.model)

    @property
    def meets_limit(self) -> bool:
        limit = self._history.job.max_arena
        return isinstance(limit, int) and self.arena is not None and self.arena <= limit

    def refuses_placement(self, result: Model) -> bool:
        """If `result` leaves more to the CPU, have the history do less from now on."""
        history, settings = self._history, self._history.settings
        if self._on_cpu is None or count_off_target(result, settings.target) <= self._on_cpu:
            return False
        if not settings.spares_cpu:
            history.settings = replace(settings, spares_cpu=True)
        elif settings.stop_after is None and not self._needs_rewrites:
            history.make_none("leave more to the CPU")
        return history.settings is not settings

    def refuses_arena(self, result: Model) -> bool:
        """If the rewrites have cost arena, even with a plan, have the history make none."""
        history = self._history
        is_needed = any(step.pass_name in history.settings.target.passes for step in history.steps)
        if self.arena is None or is_needed or not history.steps:
            return False
        size = arena_of(result).enough
        # A file with a plan is finished, so only a gain is a reason to take it apart.
        if size > self.arena or (size == self.arena and history.original.memory_plan):
            history.make_none("need more arena" if size > self.arena else "save no arena")
            return True
        return False


def _proved_arena(model: Model) -> int | None:
    """A plan that is wrong on some boards sets no standard."""
    try:
        prove_plan(model.main)
    except MismatchError:
        return None
    return arena_of(model).enough
