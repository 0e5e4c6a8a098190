"""One job from end to end: bytes, graph, rewrites, bytes, check, report."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from circlepass.errors import UsageError
from circlepass.formats import ModelSource, Packed, load, pack, source_size
from circlepass.graph import Graph, Model
from circlepass.graph.copying import copy_model
from circlepass.graph.targets import Target, find_target
from circlepass.passes.interface.shapes import declare_shapes, fix_input_shapes
from circlepass.report import Report, Summary, make_report
from circlepass.rewrite import Pass
from circlepass.rewrite.engine import Settings, rewrite
from circlepass.rewrite.outcome import Outcome, Rewrite
from circlepass.rewrite.registry import PassLike, select
from circlepass.runtime.child import Child, check_runtime
from circlepass.runtime.given import InputSource, given_inputs
from circlepass.runtime.history import Step
from circlepass.runtime.verification import Verification, verify_rewrites

_SHAPE_PASSES = ("fold_shape", "fold_constants")
_REGION_CONTEXT = 3


@dataclass(frozen=True)
class Job:
    passes: Sequence[PassLike] | None = None
    skip: Sequence[PassLike] = ()
    plugins: Sequence[Pass] = ()
    target: str | Target | None = None
    verify: bool = True
    inputs: InputSource | None = None
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    declares_shapes: bool = False
    """Write the inferred shapes over those that the file declares."""
    runtime: str = "litert"
    explain: bool = False
    stop_after: int | None = None
    progress: Callable[[str], None] = field(default=lambda _: None)


def run_job(source: ModelSource | Model, job: Job) -> tuple[Packed, Report]:
    check_runtime(job.runtime)
    if job.stop_after is not None and job.stop_after < 0:
        raise UsageError("the number of rewrites to stop after cannot be negative")
    job.progress("Reading")
    loaded = source if isinstance(source, Model) else load(source)
    before = Summary.of(loaded, source_size(loaded) or pack(loaded).size)
    history = _History(loaded, job)
    # Without a check to come, and with no caller holding the model, nothing needs the original.
    model = history.start(is_last_use=not job.verify and loaded is not source)
    given = given_inputs(job.inputs, model)
    with Child(job.runtime) as child:
        # The interpreter takes a while to start, and can do so beside the rewriting.
        outcome = history.play(model, on_first_rewrite=child.start if job.verify else None)
        job.progress("Laying out the file")
        packed = pack(model)
        verification = Verification("skipped" if outcome.rewrites else "unchanged")
        if outcome.rewrites and job.verify:
            job.progress("Verifying")
            child.remember(model, packed)
            verification = verify_rewrites(loaded, model, history, child, given)
    names = [each.name for each in history.passes]
    after = Summary.of(model, packed.size)
    return packed, make_report(
        model, history.settings, names, (before, after), outcome, verification
    )


class _History:
    """The rewrites of one job. They are repeatable, so any state between can be had again."""

    def __init__(self, original: Model, job: Job) -> None:
        self._original, self._job = original, job
        self.steps: list[Rewrite] = []
        target = job.target
        if not isinstance(target, Target):
            target = find_target(target, original.format)
        named = job.passes
        if named is not None and job.input_shapes:
            named = [*named, *_SHAPE_PASSES]
        self.passes = select(named, target.name, job.skip, job.plugins)
        # Whoever names a pass for a Circle operator, and no target, wants that operator.
        beyond_target = named is not None and job.target is None
        self.settings = Settings(
            target, beyond_target, job.stop_after, job.explain, named is not None
        )

    def start(self, is_last_use: bool = False) -> Model:
        model = self._original if is_last_use else copy_model(self._original)
        fix_input_shapes(model, self._job.input_shapes)
        return model

    def play(self, model: Model, on_first_rewrite: Callable[[], object] | None) -> Outcome:
        drawn: set[tuple[str, str]] = set()

        def is_first_of_its_kind(step: Rewrite) -> bool:
            return (step.pass_name, step.rule) not in drawn

        def note(step: Rewrite) -> None:
            if on_first_rewrite is not None and step.number == 1:
                on_first_rewrite()
            drawn.add((step.pass_name, step.rule))
            if step.number % 100 == 0:
                self._job.progress(f"Rewriting: {step.number:,} so far")

        self._job.progress("Rewriting")
        settings = replace(self.settings, wants_graphs=is_first_of_its_kind, on_rewrite=note)
        outcome = rewrite(model, self.passes, settings)
        if self._job.input_shapes or self._job.declares_shapes:
            declare_shapes(model)
        self.steps = outcome.rewrites
        return outcome

    def model_after(self, count: int) -> Model:
        self._job.progress(f"Looking for the cause at rewrite {count:,}")
        model = self.start()
        rewrite(model, self.passes, replace(self.settings, stop_after=count, explain=False))
        return model

    def regions(self, wanted: Callable[[Step], bool]) -> Iterator[tuple[Step, Graph, Graph]]:
        settings = replace(
            self.settings, wants_graphs=wanted, context=_REGION_CONTEXT, explain=False
        )
        for step in rewrite(self.start(), self.passes, settings).rewrites:
            if step.graphs is not None:
                self._job.progress(f"Verifying rewrite {step.number:,} alone")
                yield step, *step.graphs
