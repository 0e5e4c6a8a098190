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
from circlepass.targets.micro.arena import arena_of
from circlepass.targets.micro.builds import tensor_bytes
from circlepass.verify.device.fitting import check_fit
from circlepass.verify.device.memory_plan import prove_plan
from circlepass.verify.verdict import Verification
from circlepass.wording import counted

_PLAN_BYTES = 80
"""What a plan adds to the file, besides an offset for each tensor."""
_RECUT = 0.95
"""A file with a plan may have spent its share of multiply-adds. More have to buy this much."""


class ArenaTooSmall(BudgetError):
    """The model needs more, however it is cut."""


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
    # The greedy planner can do worse on a better graph. A plan then closes its gaps, at any price.
    has_grown = history.most_arena is not None and arena_of(model).enough > history.most_arena
    if not (model.memory_plan if is_for_vela else _wants_plan(history, model, has_grown)):
        return None
    bare = copy_model(model)
    bare.drop_plan()
    number = len(outcome.rewrites) + 1
    if is_for_vela:
        fit = Fit(model, arena_of(model))
        outcome.rewrites.append(Rewrite(number, PLAN_MEMORY.name, "NoPlan"))
        outcome.notes.append("The memory plan was dropped, since Vela would keep it for its own.")
    else:
        job.progress("Planning the memory" if job.max_arena is None else "Searching for strips")
        search = Search(bare, target)
        if (better := _better_fit(search, model, job.max_arena, outcome, has_grown)) is None:
            return None
        prove_plan((fit := better).model.main)
        outcome.rewrites += _steps(fit, number)
        outcome.notes += _cost_of_strips(search.uncut, fit)
    if job.verify:
        job.progress("Checking the memory plan")
        check_fit(result, child, (bare, fit.model), fit.joined, given)
    else:
        result.status = "skipped"
    return bare if is_for_vela else fit.model


def _better_fit(
    search: Search, model: Model, limit: Limit | None, outcome: Outcome, has_grown: bool
) -> Fit | None:
    """None if `model` is as good as it stands, with the plan that it may still have."""
    size = arena_of(model).enough
    try:
        prove_plan(model.main)
    except MismatchError as error:
        outcome.notes.append(f"The file's own plan was replaced: {error}.")
        return _best_fit(search, limit)
    fit = _best_fit(search, None if isinstance(limit, int) and size <= limit else limit)
    if model.memory_plan and limit == LEAST and fit.arena.enough > _RECUT * size:
        fit = search.uncut
    if came_with_plan(model) and not model.memory_plan:
        return fit if fit.joined or fit.model.memory_plan else None
    # Unasked, a plan has to save more RAM than it takes of the flash.
    price = _PLAN_BYTES + 4 * len(model.main.values) if limit is None and not has_grown else 0
    return fit if fit.arena.enough + price < size else None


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


def _wants_plan(history: History, model: Model, has_grown: bool) -> bool:
    job = history.job
    if job.max_arena is not None or (came_with_plan(model) and history.passes):
        return True
    # A plan adds to the file, so it gives way to a limit on the size alone.
    return (
        history.settings.target.backend.runtime == "micro"
        and any(
            each.name == PLAN_MEMORY.name
            and (each.is_requested or has_grown or job.max_size is None)
            for each in history.passes
        )
        and job.stop_after is None
    )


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
    raise _too_small(limit, f"{text}. {_what_sets(least)}")


def _too_small(limit: int, why: str) -> ArenaTooSmall:
    return ArenaTooSmall(f"the model does not fit into an arena of {limit:,} bytes: {why}")


def _added(uncut: Fit, fit: Fit) -> str:
    return f"{fit.multiply_adds / max(uncut.multiply_adds, 1) - 1:.1%}"


def _what_sets(fit: Fit) -> str:
    layout, peak = fit.arena.largest, fit.arena.peak
    if peak is None or layout.loading > layout.used:
        return "That much holds tflite-micro's own records while it loads the model"
    place = "".join(f" (operator {origin} of the file)" for origin in peak.node.origins[-1:])
    text = (
        f"tflite-micro keeps {layout.persistent:,} for its own records, and the peak is "
        f"{peak.size:,} at a {peak.node.kind}{place}"
    )
    inputs = fit.model.main.inputs
    if 2 * (size := sum(map(tensor_bytes, inputs))) > peak.size:
        text += f". The inputs alone take {size:,}"
        if any(each.dtype.is_float for each in inputs):
            text += ", and as int8 a quarter: see `--input-type` and `circlepass quantize`"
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
