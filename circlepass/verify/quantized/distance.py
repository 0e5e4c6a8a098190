"""How far integer results lie from their float reference, and how far a rewrite may move them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from circlepass.ir import Array, Model
from circlepass.runtime.child import Child, OutOfTime, RunFailure
from circlepass.runtime.inputs import Entry, generated, redrawn
from circlepass.runtime.trials import Results, Runner, Trial
from circlepass.verify.metrics.comparison import work_of
from circlepass.verify.quantized.deviation import Channels, Deviation, Reference
from circlepass.verify.quantized.float_reference import float_reference

_FURTHER, _SLACK = 1.25, 0.005
_CHANNEL_FURTHER, _CHANNEL_SHARE = 2, 3
"""One channel has few numbers, so chance plays a larger part. It may be this many times as far as
it was, or this many times the whole tensor's limit in its own units, and a step more."""
_CHANNEL_SAMPLES = 24
"""Fewer numbers do not tell how much a channel varies."""
UNRUNNABLE = 0.03
"""An original that runs nowhere is taken to be at this distance."""

_FEWEST_TRIALS, _MOST_TRIALS = 6, 96
_ELEMENTS, _WORK = 1 << 13, 1 << 23
"""This many elements of each output give a steady distance. The trials may cost this much work."""
SECOND_LOOK = 4
"""Equally good models differ by chance, so a close call gets this many times the trials."""

Place: TypeAlias = tuple[int, int]
"""The numbers of an entry point and of one of its outputs."""
Draws: TypeAlias = Callable[[Entry], Iterable[Sequence[Array]]]


class Stray(NamedTuple):
    """A channel that is past its limit. The distances are in the tensor's real numbers."""

    axis: int
    position: int
    before: float
    after: float
    limit: float
    is_sure: bool
    """Enough trials show it to rule out a rare event, which the original might have had too."""

    def __str__(self) -> str:
        return (
            f"is {self.after:.2g} away from the float reference at index {self.position} of axis "
            f"{self.axis}, where {self.before:.2g} allows {self.limit:.2g}"
        )


@dataclass(frozen=True)
class Distances:
    """Root mean square distances from the float reference. A constant answer scores 1."""

    before: float
    after: float
    stray: Stray | None = None

    @staticmethod
    def between(before: Deviation | None, after: Deviation) -> Distances:
        """`before` is None if the original runs nowhere."""
        whole = Distances(before.distance if before else UNRUNNABLE, after.distance)
        olds = before.channels if before else dict.fromkeys(after.channels)
        strays = (
            _stray(olds[key], new, _CHANNEL_SHARE * whole.limit)
            for key, new in after.channels.items()
            if key in olds
        )
        worst = max(filter(None, strays), key=lambda each: each.is_sure, default=None)
        return replace(whole, stray=worst)

    def __iter__(self) -> Iterator[float]:
        return iter((self.before, self.after))

    @property
    def limit(self) -> float:
        return _FURTHER * self.before + _SLACK

    @property
    def severity(self) -> tuple[bool, bool, float]:
        return self.is_too_far, self.needs_second_look, self.after / self.limit

    @property
    def is_too_far(self) -> bool:
        return self.after > self.limit or (self.stray is not None and self.stray.is_sure)

    @property
    def needs_second_look(self) -> bool:
        return self.after > self.limit or self.stray is not None

    @property
    def is_conclusive(self) -> bool:
        """Whether a constant answer would have failed."""
        return self.limit < 1

    def __str__(self) -> str:
        if self.stray and self.after <= self.limit:
            return str(self.stray)
        return (
            f"is {self.after:.2g} away from the float reference, where {self.before:.2g} "
            f"allows {self.limit:.2g}"
        )


def _stray(old: Channels | None, new: Channels, share: float) -> Stray | None:
    """Find the channel furthest past its limit. Any channel may err by `share` of its spread."""
    if old is None:
        before = np.full(new.spreads.shape, UNRUNNABLE * _rms(new.spreads))
    else:
        before = _rms(old.errors)
    limits = np.maximum(_CHANNEL_FURTHER * before, share * new.spreads) + new.steps
    after = new.errors.mean(0)
    surely = after - 2 * new.errors.std(0, ddof=1) / math.sqrt(len(new.errors))
    excess = (surely if (surely > limits).any() else after) - limits
    if not excess[at := int(excess.argmax())] > 0:
        return None
    is_sure = bool(surely[at] > limits[at]) and new.samples >= _CHANNEL_SAMPLES
    return Stray(new.axis, at, before[at], after[at], limits[at], is_sure)


def _rms(numbers: Array) -> Array:
    return np.asarray(np.sqrt(np.square(numbers).mean(0)))


def worst_of(distances: Iterable[Distances | None]) -> Distances | None:
    return max(filter(None, distances), key=lambda each: each.severity, default=None)


class OnlyFirstRuns(Exception):
    """The second model fails on what the first one runs."""


class Baseline:
    """A model's results and its float reference's. Raises RunFailure if the latter fails."""

    def __init__(
        self, child: Child, model: Model, entry_points: Sequence[Entry], draws: Draws, count: int
    ) -> None:
        """`count` is the most trials for each entry point."""
        self._entry_points = entry_points
        reference = Runner(child, float_reference(model), entry_points)
        drawn = (islice(draws(entry), count) for entry in entry_points)
        trials = [[Trial(n, inputs) for inputs in each] for n, each in enumerate(drawn)]
        self.results: dict[str, Results] = {}
        """The model's own results, with each kind of kernels that runs it."""
        runner = Runner(child, model, entry_points)
        for kernels in child.kernels:
            if found := _searched(runner, kernels, trials, count):
                self.results[kernels] = found
                trials = [[trial for trial in each if trial in found] for each in trials]
        for kernels in reversed(child.kernels):
            if exact := _searched(reference, kernels, trials, count):
                self.exact = exact
                return
        raise RunFailure("its float reference does not run")

    @cached_property
    def _references(self) -> dict[Place, tuple[list[Trial], Reference]]:
        found = {}
        for number, entry in enumerate(self._entry_points):
            trials = [trial for trial in self.exact if trial.entry_id == number]
            for output, value in enumerate(entry.outputs.values()):
                exact = [self.exact[trial][output] for trial in trials]
                found[number, output] = trials, Reference(value, exact)
        return found

    def deviations(self, results: Results) -> dict[Place, Deviation]:
        """Return the deviation of each output that varies with the input."""
        return {
            place: deviation
            for place, (trials, reference) in self._references.items()
            if (deviation := reference.deviation([results[each][place[1]] for each in trials]))
        }


class ReferenceRun:
    """Measures two models against the first one's float reference, or raises RunFailure."""

    def __init__(
        self,
        child: Child,
        models: Sequence[Model],
        entry_points: Sequence[Sequence[Entry]],
        draws: Draws,
        count: int = 0,
    ) -> None:
        """`count` is the number of trials, if the draws have an end."""
        self._child, self._models = child, models
        self._entry_points, self._draws = entry_points, draws
        self.distances: dict[Place, Distances] = {}
        """Each output's distances, with the kernels that come nearest to the limit."""
        self.kernels: list[str] = []
        self.trials = 0
        self._measure(count or trial_count(models[0]))
        if not count and any(each.needs_second_look for each in self.distances.values()):
            self._measure(SECOND_LOOK * trial_count(models[0]))

    def _measure(self, count: int) -> None:
        baseline = Baseline(self._child, self._models[0], self._entry_points[0], self._draws, count)
        runner = Runner(self._child, self._models[1], self._entry_points[1])
        found: defaultdict[Place, list[Distances]] = defaultdict(list)
        self.kernels, failure = [], None
        for kernels in baseline.results or self._child.kernels:
            try:
                results = runner.run(kernels, list(baseline.exact))
            except OutOfTime:
                raise
            except RunFailure as error:
                if baseline.results:
                    raise OnlyFirstRuns(str(error)) from None
                failure = error
                continue
            self.kernels.append(kernels)
            before = baseline.deviations(baseline.results[kernels]) if baseline.results else {}
            for place, after in baseline.deviations(results).items():
                found[place].append(Distances.between(before.get(place), after))
        if failure and not self.kernels:
            raise failure
        self.distances = {at: max(each, key=lambda d: d.severity) for at, each in found.items()}
        self.trials = len(baseline.exact) * len(self.kernels)


def trial_count(model: Model) -> int:
    sizes = [abs(math.prod(v.dims)) for graph in model.entry_graphs for v in graph.outputs]
    wanted = min(_ELEMENTS // max(min(sizes, default=1), 1), _WORK // (work_of(model) + 1))
    return min(max(wanted, _FEWEST_TRIALS), _MOST_TRIALS)


def varied(
    entry: Entry, first: Sequence[Array] | None = None, like: Sequence[Sequence[Array]] = ()
) -> Iterator[Sequence[Array]]:
    """Yield endless trials, many of each shape, so that they show how each element varies.

    They have the shapes of `first`, which is also a trial, or else those of `like`.
    """
    firsts = [first] if first else like or [[*e.values()] for e in islice(generated(entry), 2)]
    if first:
        yield first
    for several in zip(
        *(redrawn(entry, each, seed) for seed, each in enumerate(firsts)), strict=True
    ):
        yield from several


def runnable_inputs(child: Child, model: Model, entry: Entry) -> list[Sequence[Array]]:
    """The first two drawn inputs that `model` takes. Many a dynamic size allows only one value."""
    trials = (Trial(0, [*each.values()]) for each in generated(entry))
    found = _searched(Runner(child, model, [entry]), child.kernels[-1], [trials], 2)
    return [trial.inputs for trial in found]


def _searched(
    runner: Runner, kernels: str, trials: Sequence[Iterable[Trial]], count: int
) -> Results:
    try:
        return runner.search(kernels, [*map(iter, trials)], count)[0]
    except OutOfTime:
        raise
    except RunFailure:
        return {}
