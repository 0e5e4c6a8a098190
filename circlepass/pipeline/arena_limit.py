"""The last rewrites for a microcontroller: strips within the limit, and the memory plan."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from circlepass.errors import BudgetError, MismatchError
from circlepass.formats.memory_plan import came_with_plan
from circlepass.ir import Model, Value
from circlepass.ir.copying import copy_model
from circlepass.memory.search import MODEST_WORK, MOST_WORK, Fit, Search
from circlepass.passes.convert.plan_memory import PLAN_MEMORY
from circlepass.pipeline.history import History
from circlepass.pipeline.limits import LEAST, Limit
from circlepass.runtime.footprint import Footprint
from circlepass.targets.micro.arena import arena_of
from circlepass.targets.micro.builds import tensor_bytes
from circlepass.verify.device.memory_plan import prove_plan
from circlepass.wording import counted

_PLAN_BYTES = 80
"""What a plan adds to the file, besides an offset for each tensor."""
_RECUT = 0.95
"""A file with a plan may have spent its share of multiply-adds. More have to buy this much."""


class ArenaTooSmall(BudgetError):
    """The model needs more, however it is cut."""


@dataclass(frozen=True)
class ArenaChange:
    model: Model
    steps: list[tuple[str, str, str | None]]
    """For the report: each with its pass, its rule and its tensor."""
    notes: list[str]
    compared: tuple[Model, Model]
    """The first without its plan has to give what the second gives with it."""
    joined: Sequence[tuple[Value, Value]] = ()


def within_arena(history: History, model: Model, most: int | None) -> ArenaChange | None:
    """Cut and plan a copy of `model` as the job asks. None if it is to stay as it is.

    `most` is the input's arena, where the result has to stay within it.
    """
    job, target = history.job, history.settings.target
    limit = job.max_arena
    if model.frozen:
        if isinstance(limit, int) and (size := arena_of(model).enough) > limit:
            raise _too_small(limit, f"it takes {size:,}, and {model.frozen}")
        return None
    if target.backend.accelerator:
        return _without_plan(model) if model.memory_plan else None
    # The greedy planner can do worse on a better graph. A plan then closes its gaps, at any price.
    has_grown = most is not None and arena_of(model).enough > most
    if not _wants_plan(history, model, has_grown):
        return None
    job.progress("Planning the memory" if limit is None else "Searching for strips")
    search, notes = Search(copy_model(model), target), list[str]()
    try:
        prove_plan(model.main)
    except MismatchError as error:
        notes.append(f"The file's own plan was replaced: {error}.")
        fit: Fit | None = _best_fit(search, limit)
    else:
        fit = _better_fit(search, model, limit, has_grown)
    if fit is None:
        return None
    prove_plan(fit.model.main)
    results = (cut.division.strips.stage.results[-1] for cut in fit.choice.cuts)
    steps = [("cut_into_strips", "Strips", each.name) for each in results]
    steps.append((PLAN_MEMORY.name, "Plan", None))
    notes += _cost_of_strips(search.uncut, fit)
    return ArenaChange(fit.model, steps, notes, (search.uncut.model, fit.model), fit.joined)


def _without_plan(model: Model) -> ArenaChange:
    bare = copy_model(model)
    bare.drop_plan()
    note = "The memory plan was dropped, since Vela would keep it for its own."
    return ArenaChange(bare, [(PLAN_MEMORY.name, "NoPlan", None)], [note], (bare, model))


def _better_fit(search: Search, model: Model, limit: Limit | None, has_grown: bool) -> Fit | None:
    """None if `model` is as good as it stands, with the plan that it may still have."""
    size = arena_of(model).enough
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
        why = footprint.after.error if footprint else "it needs integers, and the extra [ethos]"
        raise BudgetError(f"Vela cannot tell whether the model fits into {limit:,} bytes: {why}")
    small = footprint.for_size and footprint.for_size.sram_bytes
    least = min(footprint.after.sram_bytes, small or footprint.after.sram_bytes)
    if least > limit:
        raise _too_small(limit, f"the least SRAM that Vela takes is {least:,}")


def _wants_plan(history: History, model: Model, has_grown: bool) -> bool:
    job = history.job
    if job.max_arena is not None or (came_with_plan(model) and history.passes):
        return True
    target = history.settings.target
    if target.backend.runtime != "micro" or job.stop_after is not None:
        return False
    if any(map(target.stops_at, model.nodes())):
        return False
    # A plan adds to the file. A float model may yet meet a quantizer, which would keep its plan.
    is_integer = any(value.is_quantized for node in model.nodes() for value in node.outputs)
    is_due = has_grown or (is_integer and job.max_size is None)
    return any(p.name == PLAN_MEMORY.name and (is_due or p.is_requested) for p in history.passes)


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


def _cost_of_strips(uncut: Fit, fit: Fit) -> list[str]:
    if not (cuts := fit.choice.cuts):
        return []
    stages = counted(len(cuts), "stage")
    operators = counted(sum(cut.stop - cut.start for cut in cuts), "operator")
    strips = sum(len(cut.division.borders) - 1 for cut in cuts)
    more = _added(uncut, fit) if uncut.multiply_adds else "no"
    return [f"Cut {operators} in {stages} into {strips} strips, for {more} more multiply-adds."]
