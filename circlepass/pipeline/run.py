"""One job from end to end: bytes, graph, rewrites, bytes, check, report."""

from __future__ import annotations

from functools import partial

from circlepass.errors import CirclepassError, UsageError
from circlepass.formats import (
    Bundle,
    ModelSource,
    Packed,
    load_any,
    pack,
    pack_untouched,
    source_size,
)
from circlepass.formats.reader import read_again
from circlepass.ir import Model
from circlepass.ir.copying import copy_model
from circlepass.passes.convert.interface.types import ConvertInterface
from circlepass.pipeline.arena_limit import ArenaTooSmall, require_sram, within_arena
from circlepass.pipeline.history import History
from circlepass.pipeline.job import Job
from circlepass.pipeline.size_limit import Fitted, within_size
from circlepass.pipeline.suggestions import suggestions
from circlepass.report import Report, Summary, make_report
from circlepass.report.bundles import bundle_report
from circlepass.report.interface import ports
from circlepass.report.placement import Placement, fallback_runtime, lost_kernels
from circlepass.report.slowdown import estimated_times, slowdown
from circlepass.rewrite.outcome import Outcome, Rewrite
from circlepass.runtime.child import DESTINATIONS, Child, reference_runtime
from circlepass.runtime.footprint import measure
from circlepass.runtime.samples import Picked, picked_samples
from circlepass.targets import find_target
from circlepass.targets.target import Target
from circlepass.verify.blame import WrongRewrite
from circlepass.verify.device.shipping import Origin, check_shipped, judging_child
from circlepass.verify.model.conversion import check_conversion, converted_samples
from circlepass.verify.models import verify_models
from circlepass.verify.regions.judge import Judge
from circlepass.verify.rewrites import Verifier
from circlepass.verify.verdict import Verification, require_proof


class _HeldBack(Exception):
    """The result leaves more to the CPU than the input, so the rewrites are made again."""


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
    size = source_size(loaded) or pack(loaded).size
    if conversion := job.conversion():
        conversion.require_quantized(loaded)
    history = History(loaded, job)
    target = history.settings.target
    # Only a check, a target's figures and limits, or a caller who holds it need the original.
    is_kept = job.verify or job.target is not None or not is_ours
    model = history.start(is_last_use=not is_kept)
    given = picked_samples(job.inputs, model)
    placement = Placement.settled(model, target)
    history.hold_to(placement)
    before = Summary.of(model, size, placement)
    times = estimated_times(model, target) if placement.has_estimate and history.passes else []
    shipped_to = (job.runtime or target.backend.runtime) if job.verify else None
    with judging_child(loaded, reference_runtime(job.runtime), shipped_to) as child:
        judge = Judge(child, loaded.format, job.progress)
        while True:
            try:
                outcome, packed, verification = _attempt(history, model, given, child, judge)
                samples = given
                if conversion:
                    steps = child, conversion, outcome, verification
                    model, packed = _converted(history, model, given, *steps) or (model, packed)
                    samples = converted_samples(given, loaded, model)
                if fitted := within_arena(history, model, samples, child, outcome, verification):
                    model, packed = fitted, pack(fitted)
                if not history.outgrows(model):
                    break
            except WrongRewrite as error:
                if job.strict or not history.leave_out(error):
                    raise
            except ArenaTooSmall:
                # The rewrites may have ended a plan by which the input fitted.
                if not (history.fits_as_given and history.outgrows(model)):
                    raise
            except _HeldBack:
                pass
            model = history.start()
    verification.left_out = [step.pass_name for step, _ in history.failures]
    verification.warnings[:0] = [
        f"{step.pass_name} was left out, since it failed its check: {error}."
        for step, error in history.failures
    ]
    placement = Placement.settled(model, target)
    stripped: dict[str, int] = {}
    if job.max_size is not None:
        model, packed, stripped = _within_size(model, packed, job, target, verification)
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
    report.stripped = stripped
    report.interface = ports(model) if conversion else []
    if times and report.changed and placement.has_estimate:
        pairs = zip(times, estimated_times(model, target), strict=False)
        report.estimated_speedups = [old / new for old, new in pairs if old and new]
    requested = {each.name for each in history.passes if each.is_requested}
    fired = [name for name in report.rewrites_by_pass if name in requested]
    report.notes[:0] = slowdown(report.estimated_speedups, target, fired)
    report.notes += lost_kernels(before.operators.keys() - after.operators.keys(), target)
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


def _attempt(
    history: History, model: Model, given: Picked, child: Child, judge: Judge
) -> tuple[Outcome, Packed, Verification]:
    """Rewrite `model` in place, and check it."""
    job = history.job
    verifier = Verifier(child, judge, history.original, history.model_after, job.progress)
    outcome = history.play(model, verifier if job.verify else None)
    if history.holds_back(model):
        raise _HeldBack
    job.progress("Laying out the file")
    is_changed = bool(outcome.rewrites or history.resized)
    packed = pack(model) if is_changed else pack_untouched(model)
    result = Verification("skipped" if is_changed else "unchanged")
    if job.verify and is_changed:
        child.remember(model, packed)
        result = verifier.conclude(model, given, may_narrow=bool(history.resized))
    if job.verify and (runtime := _destination(job, history.settings.target, model)):
        is_asked_for = job.runtime is not None
        origin = Origin(outcome.rewrites, history.model_after)
        check_shipped(result, child, model, runtime, given, job.progress, is_asked_for, origin)
    return outcome, packed, result


def _converted(
    history: History,
    before: Model,
    given: Picked,
    child: Child,
    conversion: ConvertInterface,
    outcome: Outcome,
    result: Verification,
) -> tuple[Model, Packed] | None:
    """Change the interface. That comes last, so that the checks before it need no conversion."""
    job, model = history.job, copy_model(before)
    is_changed = conversion.apply(model)
    outcome.notes += conversion.notes
    if not is_changed:
        return None
    number, lossy = len(outcome.rewrites) + 1, conversion.lossy
    outcome.rewrites.append(Rewrite(number, "convert_interface", conversion.title, lossy=lossy))
    packed = pack(model)
    if not job.verify:
        result.status = "skipped"
        return model, packed
    job.progress("Checking the new interface")
    child.remember(model, packed)
    given = converted_samples(given, before, model)
    check_conversion(result, child, before, model, given, rounds=bool(lossy))
    if runtime := _destination(job, history.settings.target, model):
        result.notes = [each for each in result.notes if not each.startswith(f"In {runtime}")]
        check_shipped(result, child, model, runtime, given, job.progress, job.runtime is not None)
        result.notes, result.warnings = map(_distinct, (result.notes, result.warnings))
    return model, packed


def _within_size(
    model: Model, packed: Packed, job: Job, target: Target, result: Verification
) -> Fitted:
    """Strip the file. That comes last, since the checks before it go by the tensors' names."""
    assert job.max_size is not None
    fitted = within_size(model, packed, job.max_size)
    is_first_change = result.status == "unchanged"
    if fitted.stripped and job.verify:
        runtime = _destination(job, target, model) if is_first_change else None
        runtime = runtime or reference_runtime(job.runtime)
        check = verify_models(model, fitted.model, runtime, progress=job.progress)
        vars(result).update(vars(check) if is_first_change else {})
    elif fitted.stripped:
        result.status = "skipped"
    return fitted


def _distinct(sentences: list[str]) -> list[str]:
    return list(dict.fromkeys(sentences))


def _destination(job: Job, target: Target, model: Model) -> str | None:
    if job.runtime is not None:
        return job.runtime if job.runtime in DESTINATIONS else None
    return None if job.target is None else target.backend.runtime or fallback_runtime(model, target)
