"""Finds the options that remove what a target still does not support, by trying them.

A cheap look at the result picks the candidates. The job is then run again with each, from the
original and without verification, so that a suggestion says what the user will get.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, NamedTuple

from circlepass.analysis.failure import MatchFailure
from circlepass.errors import CirclepassError
from circlepass.formats import pack
from circlepass.ir import DYNAMIC, Model, Node
from circlepass.ir.copying import copy_model
from circlepass.ops import ShapeError
from circlepass.pipeline.baseline import Baseline
from circlepass.pipeline.history import History
from circlepass.pipeline.job import Job
from circlepass.report.placement import RUNS, Placement
from circlepass.report.report import NOTICEABLE_GROWTH
from circlepass.report.suggestion import Suggestion
from circlepass.rewrite import ModelPass, Pass, Patch, Rule
from circlepass.rewrite.outcome import Outcome
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region
from circlepass.rewrite.registry import builtin_passes, select

_MOST_RUNS, _MOST_OPERATORS = 6, 1500
"""After the first, trials go on only until they have rewritten so many operators together."""
_TRIAL_SIZES = (32, 256, 16384)
"""The first of these that the model takes stands for each dynamic size but the batch."""
_MOST_NEIGHBOURS = 4


@dataclass(frozen=True, eq=False)
class _Result:
    job: Job
    outcome: Outcome
    placement: Placement
    options: tuple[str, ...] = ()
    costs: tuple[str, ...] = ()

    @property
    def shortfall(self) -> tuple[int, int, int]:
        placement = self.placement
        return -[*RUNS].index(placement.runs), len(placement.left), len(placement.faulty)


class _Option(NamedTuple):
    words: tuple[str, ...]
    fields: dict[str, Any]
    """The fields of the job that it sets."""
    cost: str | None = None


def suggestions(
    job: Job, outcome: Outcome, placement: Placement, original: Callable[[], Model], is_alone: bool
) -> list[Suggestion]:
    """Each leaves less than the one before it, and holds all the options that it needs.

    `original` gives a copy of the input. Unless it `is_alone`, a bundle sets its interface.
    """
    if not placement.faulty or placement.model.frozen or placement.malformed:
        return []
    search = _Search(_Result(job, outcome, placement), original)
    fixed = search.try_input_shapes() if is_alone else None
    search.try_passes(search.best)
    if fixed and fixed not in search.results:  # A pass may need the sizes, and they the pass.
        search.try_passes(fixed)
    if is_alone:
        search.try_interface_types()
    first, *better = search.results
    return [_described(each, first) for each in better if each.placement.runs != "no"]


class _Search:
    def __init__(self, first: _Result, original: Callable[[], Model]) -> None:
        self.results = [first]
        """Each one is better than the one before."""
        self._original, self._runs = original, 0

    @property
    def best(self) -> _Result:
        return self.results[-1]

    def try_input_shapes(self) -> _Result | None:
        """Return the result at fixed sizes, better or not."""
        for size in _TRIAL_SIZES if self.best.placement.left else ():
            option = _shape_option(self.best, size)
            if result := option and self._run(self.best, option):
                self._keep(result)
                return result
        return None

    def try_passes(self, start: _Result) -> None:
        options = _pass_options(start) if self.best.placement.left else ()
        if any(self._keep(self._run(start, option)) for option in options):
            self.try_passes(self.best)

    def try_interface_types(self) -> None:
        start = best = self.best
        free = [role for role in ("input", "output") if not getattr(start.job, f"{role}_type")]
        for roles in (*combinations(free, 1), *combinations(free, 2)):
            words = tuple(word for role in roles for word in (f"--{role}-type", "int8"))
            cost = f"Your app then has to handle int8 {' and '.join(f'{r}s' for r in roles)}."
            option = _Option(words, {f"{role}_type": "int8" for role in roles}, cost)
            result = best.placement.faulty and self._run(start, option, rewrites=False)
            best = result if result and result.shortfall < best.shortfall else best
        self._keep(best)

    def _keep(self, result: _Result | None) -> bool:
        is_better = result is not None and result.shortfall < self.best.shortfall
        self.results += [result] if result and is_better else []
        return is_better

    def _run(self, start: _Result, option: _Option, rewrites: bool = True) -> _Result | None:
        """None if the job then fails. The interface changes last, so that needs no `rewrites`."""
        spent = self._runs * sum(map(len, start.placement.model.graphs))
        if rewrites and (self._runs == _MOST_RUNS or spent >= _MOST_OPERATORS):
            return None
        job = replace(start.job, **option.fields, progress=lambda _: None)
        start.job.progress(f"Trying {' '.join(option.words)}")
        outcome, target = start.outcome, start.placement.target
        try:
            if rewrites:
                history = History(self._original(), job)
                model, target = history.start(), history.settings.target
                if any(0 in node.output.dims for node in model.main.nodes if node.outputs):
                    return None  # The input is too small for its windows.
                self._runs += 1
                baseline = Baseline(history, Placement.settled(model, target))
                outcome = history.play(model, None)
                while baseline.refuses_placement(model):
                    outcome = history.play(model := history.start(), None)
            else:
                model = copy_model(start.placement.model)
            if conversion := job.conversion():
                conversion.require_quantized(model)
                conversion.apply(model)
        except CirclepassError:
            return None
        costs = [option.cost] if option.cost else []
        if conversion and conversion.lossy and not rewrites:
            costs.append(f"That is lossy: {conversion.lossy}.")
        options, placement = (*start.options, *option.words), Placement.settled(model, target)
        return _Result(job, outcome, placement, options, (*start.costs, *costs))


def _described(result: _Result, first: _Result) -> Suggestion:
    losses, known = (
        dict.fromkeys((step.pass_name, step.lossy) for step in each.outcome.rewrites if step.lossy)
        for each in (result, first)
    )
    costs = [f"{name} is lossy: {loss}." for name, loss in losses if (name, loss) not in known]
    costs += result.costs
    size, old_size = (pack(each.placement.model).size for each in (result, first))
    if size >= NOTICEABLE_GROWTH * old_size:
        costs.append(f"The file grows to {size:,} bytes.")
    placement = result.placement
    return Suggestion([*result.options], placement.runs, len(placement.faulty), costs)


def _shape_option(start: _Result, size: int) -> _Option | None:
    shapes = {
        value.name: [
            n if n != DYNAMIC else size if axis else 1 for axis, n in enumerate(value.dims)
        ]
        for graph in start.placement.model.entry_graphs
        for value in graph.inputs
        if value.name and DYNAMIC in value.dims
    }
    pairs = [f"{name}={','.join(map(str, shape))}" for name, shape in shapes.items()]
    words = tuple(word for pair in pairs for word in ("--input-shape", pair))
    cost = "The model then takes only those sizes, so put in the ones that your app uses."
    fields = {"input_shapes": {**start.job.input_shapes, **shapes}}
    return _Option(words, fields, cost) if shapes else None


def _pass_options(start: _Result) -> Iterator[_Option]:
    job, placement = start.job, start.placement
    misses = [each for each in start.outcome.misses if each.node in placement.left]
    if misses and job.target is None:
        name = placement.target.name
        cost = "The result may then be larger, be requantized, or run worse in other runtimes."
        yield _Option(("--target", name), {"target": name}, cost)
    # The guards let a default pass do more once it is named.
    held_back = {each.pass_name for each in misses if not each.miss.is_unsupported}
    selected = {p.name: p for p in select(None, placement.target, (), job.plugins, job.also)}
    places = _places(placement)
    for name, entry in builtin_passes().items():
        ran = selected.get(name, Pass(name, "").as_default())
        if ran.is_requested or name in job.skip:
            continue
        steps = [step for step in entry.steps if name in held_back or step not in ran.steps]
        if any(_may_help(step, places, placement) for step in steps):
            yield _Option(("--also", name), {"also": [*job.also, name]})


def _places(placement: Placement) -> list[Node]:
    """The first operator with each fault, and its neighbours."""
    firsts = {reason: node for node, reason in reversed(placement.left.items())}
    places = []
    for node in firsts.values():
        readers = [user for value in node.outputs for user in value.users][:_MOST_NEIGHBOURS]
        places += [node, *readers, *(value.producer for value in node.inputs if value.producer)]
    return list(dict.fromkeys(places))


def _may_help(step: Rule | ModelPass, places: list[Node], placement: Placement) -> bool:
    """Whether `step` alone, with no guard asked, would take away an operator that is left."""
    model, target = placement.model, placement.target
    with suppress(MatchFailure, ShapeError, CirclepassError):
        if isinstance(step, ModelPass):
            is_changed = step.apply(copy := copy_model(model))
            return is_changed and len(Placement.settled(copy, target).left) < len(placement.left)
        for node in places:
            if node.graph and node.outputs and (step.roots is None or node.op in step.roots):
                offers = step.patches(Context(model, node.graph, target.for_model(model)), node)
                patches = (each for each in offers if isinstance(each, Patch) and each.replacements)
                if any(placement.left.keys() & Region(each).nodes for each in patches):
                    return True
    return False
