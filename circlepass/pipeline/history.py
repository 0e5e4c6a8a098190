"""Makes the rewrites of one job, and makes them again on request."""

from __future__ import annotations

from dataclasses import replace

from circlepass.errors import MismatchError
from circlepass.ir import Model
from circlepass.ir.change import Change
from circlepass.ir.copying import copy_model
from circlepass.passes.convert.interface.shapes import declare_shapes, fix_input_shapes
from circlepass.pipeline.job import Job, target_of
from circlepass.report.placement import Placement
from circlepass.rewrite.engine import Settings, rewrite
from circlepass.rewrite.guards.partitions import count_off_target
from circlepass.rewrite.outcome import Outcome, Rewrite
from circlepass.rewrite.registry import select
from circlepass.targets.micro.arena import arena_of
from circlepass.verify.blame import WrongRewrite
from circlepass.verify.device.memory_plan import prove_plan
from circlepass.verify.rewrites import Verifier

_SHAPE_PASSES = ("fold_shape", "fold_constants")


class History:
    """The rewrites of one job. They are repeatable, so any state between can be had again."""

    def __init__(self, original: Model, job: Job) -> None:
        self.original, self.job = original, job
        self.resized: dict[str, list[int]] = {}
        self.failures: list[tuple[Rewrite, str]] = []
        """The rewrites that are left out, each with how it failed."""
        self._steps: list[Rewrite] = []
        self._most_on_cpu: int | None = None
        self._needs_rewrites = False
        self._why_none: str | None = None
        self.most_arena: int | None = None
        """The input's arena, where the result has to stay within it."""
        target = target_of(job, original)
        named = job.passes
        if named is not None and job.input_shapes:
            named = [*named, *_SHAPE_PASSES]
        self.passes = select(named, target, job.skip, job.plugins, job.also)
        # Whoever names a pass for a Circle operator, and no target, wants that operator.
        self.settings = Settings(
            target,
            job.target is None,
            job.stop_after,
            job.explain,
            saves_bytes=job.max_size is not None,
        )

    def start(self, is_last_use: bool = False) -> Model:
        model = self.original if is_last_use else copy_model(self.original)
        inputs = {value: value.shape for graph in model.entry_graphs for value in graph.inputs}
        fix_input_shapes(model, self.job.input_shapes)
        self.resized = {str(v.name): [*v.dims] for v in inputs if v.shape != inputs[v]}
        return model

    def play(self, model: Model, verifier: Verifier | None) -> Outcome:
        drawn: set[tuple[str, str]] = set()
        self._steps = []

        def note(step: Rewrite, change: Change | None) -> None:
            self._steps.append(step)
            if change is not None and (step.pass_name, step.rule) not in drawn:
                step.graphs = change.sides()
            drawn.add((step.pass_name, step.rule))
            if step.number % 100 == 0:
                self.job.progress(f"Rewriting: {step.number:,} so far")
            if verifier is not None:
                verifier.check(step, change)

        self.job.progress("Rewriting")
        outcome = rewrite(model, self.passes, replace(self.settings, on_rewrite=note))
        if self._why_none:
            outcome.notes.append(f"No rewrite was made: the result would {self._why_none}.")
        if self.job.input_shapes or self.job.declares_shapes:
            declare_shapes(model)
        return outcome

    def leave_out(self, error: WrongRewrite) -> bool:
        """Do without the rewrite at fault from now on, unless the user named or wrote its pass."""
        step = self._steps[error.number - 1]
        owner = next(each for each in self.passes if each.name == step.pass_name)
        if owner.is_requested or owner.joins_default:
            return False
        rule = step.pass_name, step.rule
        # Each failure costs a whole run, so a rule that fails twice goes altogether.
        has_failed = any((each.pass_name, each.rule) == rule for each, _ in self.failures)
        place = rule if has_failed else (*rule, step.subgraph, step.tensor)
        self.settings = replace(self.settings, left_out=self.settings.left_out | {place})
        self.failures.append((step, str(error)))
        return True

    def hold_to(self, placement: Placement) -> None:
        """Hold the result to the input's arena, and to its count of operators off the target.

        An input that does not run has nothing to lose, and a user who names a pass wants it.
        """
        is_asked = self.job.stop_after is not None or any(p.is_requested for p in self.passes)
        is_judged = self.job.target is not None and not (is_asked or placement.malformed)
        if is_judged and placement.runs != "no" and not self.job.avoid:
            self._most_on_cpu = count_off_target(placement.model, placement.target)
            self._needs_rewrites = placement.runs == "wrongly"
            has_arena = placement.runs == "yes" and placement.target.backend.runtime == "micro"
            if has_arena and not self.job.conversion():
                self.most_arena = _proved_arena(placement.model)

    def holds_back(self, result: Model) -> bool:
        """If `result` is past that limit, do less from now on. In the end that is nothing."""
        settings = self.settings
        if (
            self._most_on_cpu is None
            or count_off_target(result, settings.target) <= self._most_on_cpu
        ):
            return False
        if not settings.spares_cpu:
            self.settings = replace(settings, spares_cpu=True)
        elif settings.stop_after is None and not self._needs_rewrites:
            self._make_none("leave more to the CPU")
        return self.settings is not settings

    def outgrows(self, result: Model) -> bool:
        """If the rewrites have cost arena, even with a plan, make none from now on."""
        is_needed = any(step.pass_name in self.settings.target.passes for step in self._steps)
        if self.most_arena is None or is_needed or not self._steps:
            return False
        size = arena_of(result).enough
        # A file with a plan is finished, so only a gain is a reason to take it apart.
        if size > self.most_arena or (size == self.most_arena and self.original.memory_plan):
            self._make_none("need more arena" if size > self.most_arena else "save no arena")
            return True
        return False

    @property
    def fits_as_given(self) -> bool:
        limit = self.job.max_arena
        return isinstance(limit, int) and self.most_arena is not None and self.most_arena <= limit

    def _make_none(self, reason: str) -> None:
        self.settings, self._why_none = replace(self.settings, stop_after=0), reason

    def model_after(self, count: int) -> Model:
        model = self.start()
        rewrite(model, self.passes, replace(self.settings, stop_after=count, explain=False))
        return model


def _proved_arena(model: Model) -> int | None:
    """A plan that is wrong on some boards sets no standard."""
    try:
        prove_plan(model.main)
    except MismatchError:
        return None
    return arena_of(model).enough
