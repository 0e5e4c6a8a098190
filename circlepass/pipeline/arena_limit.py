"""The last rewrites for a microcontroller: strips within the limit, and the memory plan."""

from __future__ import annotations

from collections.abc import Iterator

from circlepass.errors import BudgetError, MismatchError
from circlepass.formats.memory_plan import came_with_plan
from circlepass.ir import Model
from circlepass.ir.copying import copy_model
from circlepass.memory.search import MODEST_WORK, MOST_WORK, Fit, Search
from circlepass.passes.convert.plan_memory import PLAN_MEMORY
from circlepass.pipeline.history import History
from circlepass.pipeline.limits import LEAST, Limit
from circlepass.rewrite.outcome import Outcome, Rewrite
from circlepass.runtime.child import Child
from circlepass.runtime.footprint import Footprint
from circlepass.runtime.samples import Picked
from circlepass.targets.micro.arena import Arena, arena_of
from circlepass.verify.device.fitting import check_fit
from circlepass.verify.device.memory_plan import prove_plan
from circlepass.verify.verdict import Verification
from circlepass.wording import counted

_NAMED_TENSORS = 3


def within_arena(
    history: History,
    model: Model,
    given: Picked,
    child: Child,
    outcome: Outcome,
    result: Verification,
) -> Model | None:
    """A copy of `model` that is cut and planned as the job asks. None if it stays as it is."""
    job, target = history.job, history.settings.target
    if model.frozen:
        if isinstance(job.max_arena, int) and (size := arena_of(model).enough) > job.max_arena:
            raise _too_small(job.max_arena, f"it takes {size:,}, and {model.frozen}")
        return None
    # Vela makes its own plan, but only for a file that has none.
    is_for_vela = target.backend.accelerator is not None
    if not (model.memory_plan if is_for_vela else _wants_plan(history, model)):
        return None
    bare = copy_model(model)
    bare.drop_plan()
    if is_for_vela:
        outcome.rewrites.append(Rewrite(len(outcome.rewrites) + 1, PLAN_MEMORY.name, "NoPlan"))
        changed, compared, joined = bare, model, []
    else:
        job.progress("Planning the memory" if job.max_arena is None else "Searching for strips")
        search, own = Search(bare, target), _proved_arena(model, outcome)
        is_met = own is not None and isinstance(job.max_arena, int) and own <= job.max_arena
        fit = _best_fit(search, None if is_met else job.max_arena)
        if own is not None and own <= fit.arena.enough:
            return None
        if not (fit.joined or fit.model.memory_plan or model.memory_plan):
            return None
        prove_plan(fit.model.main)
        outcome.rewrites += _steps(fit, len(outcome.rewrites) + 1)
        outcome.notes += _cost_of_strips(search.uncut, fit)
        changed, compared, joined = fit.model, fit.model, [*fit.joined]
    if job.verify:
        job.progress("Checking the memory plan")
        check_fit(result, child, (bare, compared), joined, given)
    else:
        result.status = "skipped"
    return changed


def require_sram(footprint: Footprint | None, limit: int) -> None:
    """Vela cuts a model into strips itself, so on an Ethos-U the limit is held against its SRAM."""
    if footprint is None or footprint.after.sram_bytes is None:
        why = (
            footprint.after.error
            if footprint
            else "it needs an integer model, and the extra [ethos]"
        )
        raise BudgetError(f"Vela cannot tell whether the model fits into {limit:,} bytes: {why}")
    least = min(
        e.sram_bytes
        for e in (footprint.after, footprint.for_size)
        if e and e.sram_bytes is not None
    )
    if least > limit:
        raise _too_small(limit, f"the least SRAM that Vela takes is {least:,}")


def _wants_plan(history: History, model: Model) -> bool:
    job = history.job
    if job.max_arena is not None or (came_with_plan(model) and history.passes):
        return True
    # A plan adds to the file, so it gives way to a limit on the size alone.
    return (
        history.settings.target.backend.runtime == "micro"
        and any(
            each.name == PLAN_MEMORY.name and (each.is_requested or job.max_size is None)
            for each in history.passes
        )
        and job.stop_after is None
    )


def _without_planning(
    history: History, model: Model, outcome: Outcome, result: Verification
) -> Model | None:
    limit = history.job.max_arena
    if model.frozen and isinstance(limit, int) and (size := arena_of(model).enough) > limit:
        raise BudgetError(
            f"the model does not fit into an arena of {limit:,} bytes: it takes {size:,}, and "
            f"cannot be changed, since {model.frozen}"
        )
    if model.frozen or not model.memory_plan:
        return None
    copy = copy_model(model)
    for graph in copy.graphs:
        graph.set_plan({})
    outcome.rewrites.append(Rewrite(len(outcome.rewrites) + 1, PLAN_MEMORY.name, "DropPlan"))
    outcome.notes.append("The memory plan was dropped, since Vela would keep it for its own.")
    result.status = "skipped" if result.status == "unchanged" else result.status
    return copy


def _proved_arena(model: Model, outcome: Outcome) -> int | None:
    """The arena under the plan that the model still has, if that is right on every board."""
    if not model.memory_plan:
        return None
    try:
        prove_plan(model.main)
    except MismatchError as error:
        outcome.notes.append(f"The file's own plan was replaced: {error}.")
        return None
    return arena_of(model).enough


def _best_fit(search: Search, limit: Limit | None) -> Fit:
    if limit is None:
        return search.uncut
    if limit == LEAST:
        return search.least(MODEST_WORK)
    if fit := search.within(limit):
        return fit
    modest, utmost = map(search.least, (MODEST_WORK, MOST_WORK))
    least = min(modest, utmost, key=lambda each: each.arena.enough)
    text = f"the least is {modest.arena.enough:,}"
    if least is not modest:
        text += f", or {least.arena.enough:,} with {_added(search.uncut, least)} more multiply-adds"
    raise _too_small(limit, f"{text}. {_what_sets(least.arena)}")


def _too_small(limit: int, why: str) -> BudgetError:
    return BudgetError(f"the model does not fit into an arena of {limit:,} bytes: {why}")


def _added(uncut: Fit, fit: Fit) -> str:
    return f"{fit.multiply_adds / max(uncut.multiply_adds, 1) - 1:.1%}"


def _what_sets(arena: Arena) -> str:
    layout, peak = arena.largest, arena.peak
    if peak is None or layout.loading > layout.used:
        return "That much holds tflite-micro's own records of the operators and tensors"
    names = [f"{value.name!r} ({size:,})" for value, size in peak.tensors[:_NAMED_TENSORS]]
    names += [f"scratch buffers ({peak.scratch:,})"] * bool(peak.scratch)
    text = (
        f"Of these, {layout.persistent:,} are tflite-micro's own records, and {peak.size:,} are "
        f"alive at a {peak.node.kind}, such as {', '.join(names)}"
    )
    if any(value.is_input and value.dtype.is_float for value, _ in peak.tensors):
        text += ". An int8 input takes a quarter: see `--input-type` and `circlepass quantize`"
    return text


def _steps(fit: Fit, first: int) -> Iterator[Rewrite]:
    for number, cut in enumerate(fit.choice.cuts, first):
        name = cut.division.strips.stage.results[-1].name
        yield Rewrite(number, "cut_into_strips", "Strips", tensor=name)
    yield Rewrite(first + len(fit.choice.cuts), PLAN_MEMORY.name, "Plan")


def _cost_of_strips(uncut: Fit, fit: Fit) -> list[str]:
    if not (cuts := fit.choice.cuts):
        return []
    stages = counted(len(cuts), "stage")
    operators = counted(sum(cut.stop - cut.start for cut in cuts), "operator")
    strips = sum(len(cut.division.borders) - 1 for cut in cuts)
    more = _added(uncut, fit) if uncut.multiply_adds else "no"
    return [f"Cut {operators} in {stages} into {strips} strips, for {more} more multiply-adds."]
