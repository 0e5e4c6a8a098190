"""One job from end to end: bytes, graph, rewrites, bytes, check, report."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from circlepass.errors import CirclepassError, UsageError
from circlepass.formats import (
    Bundle,
    ModelSource,
    Packed,
    load_any,
    pack,
    source_size,
)
from circlepass.formats.reader import read_again
from circlepass.ir import Model
from circlepass.ir.copying import copy_model
from circlepass.pipeline.arena_limit import ArenaTooSmall, require_sram
from circlepass.pipeline.baseline import Baseline
from circlepass.pipeline.draft import Draft
from circlepass.pipeline.history import History
from circlepass.pipeline.job import Job
from circlepass.pipeline.suggestions import suggestions
from circlepass.report import Report, Summary, make_report
from circlepass.report.bundles import bundle_report
from circlepass.report.interface import ports
from circlepass.report.older_delegates import new_failures, start_failures
from circlepass.report.placement import Placement
from circlepass.report.slowdown import estimated_times, slowdown
from circlepass.runtime.child import reference_runtime
from circlepass.runtime.footprint import measure
from circlepass.runtime.samples import picked_samples
from circlepass.targets import find_target
from circlepass.targets.target import Target
from circlepass.verify.blame import WrongRewrite
from circlepass.verify.device.shipping import judging_child
from circlepass.verify.regions.judge import Judge
from circlepass.verify.verdict import require_proof


def run_job(source: ModelSource | Model, job: Job) -> tuple[Packed, Report]:
    reference_runtime(job.runtime)
    if job.stop_after is not None and job.stop_after < 0:
        raise UsageError("the number of rewrites to stop after cannot be negative")
    job.progress("Reading")
    loaded = load_any(source)
    if isinstance(loaded, Bundle):
        return _run_bundle(loaded, job)
    return _run_model(loaded, job, is_ours=loaded is not source)


def _run_bundle(bundle: Bundle, job: Job) -> tuple[Packed, Report]:
    if job.conversion():
        raise UsageError("a bundle's runtime sets the types of its models' inputs and outputs")
    if job.max_size is not None or job.max_arena is not None:
        raise UsageError("a limit in bytes is for one model: set it before they are bundled")
    members = [each for each in bundle.leaves() if each.is_model]
    if len(members) > 1 and (job.inputs is not None or job.input_shapes):
        raise UsageError(
            f"inputs and their shapes are for one model; this bundle has {len(members)}"
        )
    changed, reports = {}, []
    for member in members:
        model = member.model()
        try:
            packed, report = _run_model(model, job, is_ours=True, is_alone=False)
        except CirclepassError as error:
            raise type(error)(f"{member.name}: {error}") from None
        reports.append((member.name, report))
        if report.changed:
            changed[member] = packed
    packed = bundle.packed(changed)
    target = job.target if isinstance(job.target, Target) else find_target(job.target, "tflite")
    return packed, bundle_report(bundle, packed.size, target.name, reports)


def _run_model(
    loaded: Model, job: Job, is_ours: bool, is_alone: bool = True
) -> tuple[Packed, Report]:
    # Only tflite-micro reads a memory plan, so the file has to go on running there.
    is_planned = loaded.format == "tflite" and loaded.memory_plan and not loaded.frozen
    if is_planned and job.target is None and job.oldest_runtime is None:
        job = replace(job, target="micro")
    size = source_size(loaded) or pack(loaded).size
    if conversion := job.conversion():
        conversion.require_quantized(loaded)
    history = History(loaded, job)
    target = history.settings.target
    # Only a check, a target's figures and limits, or a caller who holds it need the original.
    is_kept = job.verify or job.target is not None or not is_ours
    model = history.start(is_last_use=not is_kept)
    placement = Placement.settled(model, target)
    before = Summary.of(model, size, placement)
    times = estimated_times(model, target) if placement.has_estimate and history.passes else []
    failures = start_failures(model, target)
    draft = _settled(history, Baseline(history, placement), model)
    placement = Placement.settled(draft.model, target)
    if job.max_size is not None:
        draft.fit_size(job.max_size)
    model, packed, outcome = draft.model, draft.packed, draft.outcome
    verification = draft.verification
    verification.left_out = [step.pass_name for step, _ in history.failures]
    verification.warnings[:0] = [
        f"{step.pass_name} was left out, since it failed its check: {error}."
        for step, error in history.failures
    ]
    if job.strict:
        require_proof(verification)
        placement.require_whole()
    after = Summary.of(model, packed.size, placement)
    report = make_report(
        model,
        placement,
        history.settings,
        history.passes,
        (before, after),
        outcome,
        verification,
        history.resized,
    )
    report.stripped = draft.stripped
    report.interface = ports(model) if conversion else []
    if times and report.changed and placement.has_estimate:
        pairs = zip(times, estimated_times(model, target), strict=False)
        report.estimated_speedups = [old / new for old, new in pairs if old and new]
    requested = {each.name for each in history.passes if each.is_requested}
    fired = [name for name in report.rewrites_by_pass if name in requested]
    report.notes[:0] = slowdown(report.estimated_speedups, target, fired)
    report.notes += new_failures(failures, start_failures(model, target)) if report.changed else ()
    if job.suggests and job.passes is None and job.stop_after is None:
        original = partial(read_again if is_ours else copy_model, loaded)
        report.suggestions = suggestions(job, outcome, placement, original, is_alone)
        if any(each.runs == "yes" for each in report.suggestions):
            report.advice = []
    if job.target is not None:
        versions = [loaded, model] if report.changed else [loaded]
        may_compile = job.verify or job.max_arena is not None
        report.footprint = measure(versions, target, job.progress, may_compile)
    if target.backend.accelerator and isinstance(job.max_arena, int):
        require_sram(report.footprint, job.max_arena)
    return packed, report


def _settled(history: History, baseline: Baseline, model: Model) -> Draft:
    """Make drafts, starting with `model`, until one passes its checks and is no worse."""
    job, original = history.job, history.original
    given = picked_samples(job.inputs, model)
    shipped_to = (job.runtime or history.settings.target.backend.runtime) if job.verify else None
    with judging_child(original, reference_runtime(job.runtime), shipped_to) as child:
        judge = Judge(child, original.format, job.progress)
        while True:
            try:
                draft = Draft(history, model, given, child, judge)
                if not baseline.refuses_placement(model):
                    draft.verify_rewrites()
                    if conversion := job.conversion():
                        draft.convert_interface(conversion)
                    draft.fit_arena(baseline.arena)
                    if not baseline.refuses_arena(draft.model):
                        return draft
            except WrongRewrite as error:
                if job.strict or not history.leave_out(error):
                    raise
            except ArenaTooSmall:
                # The rewrites may have ended a plan by which the input fitted.
                if not (baseline.meets_limit and baseline.refuses_arena(model)):
                    raise
            model = history.start()
