"""Makes the rewrites of one job, and makes them again on request."""

from __future__ import annotations

from dataclasses import replace

from circlepass.ir import Model
from circlepass.ir.change import Change
from circlepass.ir.copying import copy_model
from circlepass.passes.convert.interface.shapes import declare_shapes, fix_input_shapes
from circlepass.pipeline.job import Job, target_of
from circlepass.rewrite.engine import Settings, rewrite
from circlepass.rewrite.outcome import Outcome, Rewrite
from circlepass.rewrite.registry import select
from circlepass.verify.blame import WrongRewrite
from circlepass.verify.rewrites import Verifier

_SHAPE_PASSES = ("fold_shape", "fold_constants")


class History:
    """The rewrites of one job. They are repeatable, so any state between can be had again."""

    def __init__(self, original: Model, job: Job) -> None:
        self.original, self.job = original, job
        self.resized: dict[str, list[int]] = {}
        self.failures: list[tuple[Rewrite, str]] = []
        """The rewrites that are left out, each with how it failed."""
        self.steps: list[Rewrite] = []
        self._why_none: str | None = None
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
        self.steps = []

        def note(step: Rewrite, change: Change | None) -> None:
            self.steps.append(step)
            if change is not None and (step.pass_name, step.rule) not in drawn:
                step.graphs = change.sides()
            drawn.add((step.pass_name, step.rule))
            if step.number % 100 == 0:
                self.job.progress(f"Rewriting: {step.number:,} so far")
            if verifier is not None:
                verifier.check(step, change)

        self.job.progress("Rewriting")
        outcome = rewrite(model, self.passes, replace(self.settings, on_rewrite=note))
        if outcome.rewrites or self.resized:  # A size may have changed without an edit.
            model.drop_plan()
        if self._why_none:
            outcome.notes.append(f"No rewrite was made: the result would {self._why_none}.")
        if self.job.input_shapes or self.job.declares_shapes:
            declare_shapes(model)
        return outcome

    def leave_out(self, error: WrongRewrite) -> bool:
        """Do without the rewrite at fault from now on, unless the user named or wrote its pass."""
        step = self.steps[error.number - 1]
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

    def make_none(self, reason: str) -> None:
        """Make no rewrite from now on. `reason` says what the result would do with them."""
        self.settings, self._why_none = replace(self.settings, stop_after=0), reason

    def model_after(self, count: int) -> Model:
        model = self.start()
        rewrite(model, self.passes, replace(self.settings, stop_after=count, explain=False))
        return model
