"""How far integer results lie from their float twin, and how far a rewrite may move them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeAlias

import numpy as np

from circlepass.ir import Array, Model, Value
from circlepass.ir.constants import dequantized
from circlepass.runtime.child import Child, OutOfTime, RunFailure
from circlepass.runtime.inputs import Entry, generated, redrawn
from circlepass.runtime.trials import Results, Runner, Trial
from circlepass.verify.comparison import work_of
from circlepass.verify.twin import float_twin

_FURTHER, _SLACK = 1.25, 0.005
UNRUNNABLE = 0.03
"""The distance of an original that runs nowhere."""

_FEWEST_TRIALS, _MOST_TRIALS = 6, 96
_ELEMENTS, _WORK = 1 << 13, 1 << 23
"""So many elements of each output give a steady distance. They may cost so much work."""
SECOND_LOOK = 4
"""Two models that are equally good differ by chance. So many times the trials tell."""
_SAMPLED = 1 << 16

Place: TypeAlias = tuple[int, int]
"""An entry, and one of its outputs."""
Draws: TypeAlias = Callable[[Entry], Iterable[Sequence[Array]]]


class Distances(NamedTuple):
    """From the twin, as a root mean square, in units in which a constant answer scores 1."""

    before: float
    after: float

    @property
    def limit(self) -> float:
        return _FURTHER * self.before + _SLACK

    @property
    def strain(self) -> float:
        return self.after / self.limit

    @property
    def is_too_far(self) -> bool:
        return self.after > self.limit

    @property
    def is_telling(self) -> bool:
        """Whether a constant answer would have failed."""
        return self.limit < 1

    def __str__(self) -> str:
        return (
            f"is {self.after:.2g} away from the float twin, where {self.before:.2g} "
            f"allows {self.limit:.2g}"
        )


def most_strained(distances: Iterable[Distances | None]) -> Distances | None:
    return max(filter(None, distances), key=lambda each: each.strain, default=None)


class OnlyFirstRuns(Exception):
    """The second model fails on what the first one runs."""


class Yardstick:
    """The twin's results on inputs that it takes. Raises RunFailure if there are none."""

    def __init__(
        self, child: Child, model: Model, ways: Sequence[Entry], draws: Draws, count: int
    ) -> None:
        """`count` is the most trials of each way."""
        self._ways = ways
        twin = Runner(child, float_twin(model), ways)
        trials = [[Trial(n, each) for each in islice(draws(w), count)] for n, w in enumerate(ways)]
        self.results: dict[str, Results] = {}
        """The model's own, with each kind of kernels that runs it."""
        runner = Runner(child, model, ways)
        for kernels in _kernels(child):
            if found := _searched(runner, kernels, trials):
                self.results[kernels] = found
                trials = [[trial for trial in each if trial in found] for each in trials]
        for kernels in reversed(_kernels(child)):
            if exact := _searched(twin, kernels, trials):
                self.exact = exact
                return
        raise RunFailure("its float twin does not run")

    def distances(self, results: Results) -> dict[Place, float]:
        """For each output that varies with the input."""
        found = {}
        for number, way in enumerate(self._ways):
            trials = [trial for trial in self.exact if trial.way == number]
            for output, value in enumerate(way.outputs.values()):
                pairs = [(self.exact[t][output], results[t][output]) for t in trials]
                if (distance := _distance(value, pairs)) is not None:
                    found[number, output] = distance
        return found


class TwinRun:
    """Two models against the first one's twin. Raises RunFailure if that shows nothing."""

    def __init__(
        self,
        child: Child,
        models: Sequence[Model],
        ways: Sequence[Sequence[Entry]],
        draws: Draws,
        count: int = 0,
    ) -> None:
        """`count` is the number of trials, if the draws have an end."""
        self._child, self._models, self._ways, self._draws = child, models, ways, draws
        self.distances: dict[Place, Distances] = {}
        """With the kernels that come nearest to the limit."""
        self.kernels: list[str] = []
        self.trials = 0
        self._measure(count or trial_count(models[0]))
        if not count and any(each.is_too_far for each in self.distances.values()):
            self._measure(SECOND_LOOK * trial_count(models[0]))

    def _measure(self, count: int) -> None:
        stick = Yardstick(self._child, self._models[0], self._ways[0], self._draws, count)
        runner = Runner(self._child, self._models[1], self._ways[1])
        found: defaultdict[Place, list[Distances]] = defaultdict(list)
        self.kernels, failure = [], None
        for kernels in stick.results or _kernels(self._child):
            try:
                results = runner.run(kernels, list(stick.exact))
            except OutOfTime:
                raise
            except RunFailure as error:
                if stick.results:
                    raise OnlyFirstRuns(str(error)) from None
                failure = error
                continue
            self.kernels.append(kernels)
            before = stick.distances(stick.results[kernels]) if stick.results else {}
            for place, after in stick.distances(results).items():
                found[place].append(Distances(before.get(place, UNRUNNABLE), after))
        if failure and not self.kernels:
            raise failure
        self.distances = {place: max(each, key=lambda d: d.strain) for place, each in found.items()}
        self.trials = len(stick.exact) * len(self.kernels)


def trial_count(model: Model) -> int:
    sizes = [abs(math.prod(v.shape or ())) for graph in model.entry_graphs for v in graph.outputs]
    wanted = min(_ELEMENTS // max(min(sizes, default=1), 1), _WORK // (work_of(model) + 1))
    return min(max(wanted, _FEWEST_TRIALS), _MOST_TRIALS)


def varied(way: Entry, first: Sequence[Array] | None = None) -> Iterator[Sequence[Array]]:
    """Trials without end, many of each shape, so that they show how each element varies."""
    firsts = [first] if first else [[*each.values()] for each in islice(generated(way), 2)]
    yield from firsts[: bool(first)]
    for several in zip(
        *(redrawn(way, each, seed) for seed, each in enumerate(firsts)), strict=True
    ):
        yield from several


def _kernels(child: Child) -> tuple[str, ...]:
    return ("onert",) if child.runtime == "onert" else ("plain", "xnnpack")


def _searched(runner: Runner, kernels: str, trials: Sequence[Sequence[Trial]]) -> Results:
    try:
        return runner.search(kernels, [*map(iter, trials)], max(map(len, trials)))[0]
    except OutOfTime:
        raise
    except RunFailure:
        return {}


def _distance(value: Value, pairs: Sequence[tuple[Array, Array]]) -> float | None:
    """None if the twin's result does not vary. Labels and truths are right or wrong."""
    if any(exact.shape != found.shape for exact, found in pairs):
        return math.inf
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair[0].shape].append([_numbers(value, each) for each in pair])
    error = variance = 0.0
    for group in (each for each in groups.values() if len(each) > 1):
        exact, found = (np.stack(each) for each in zip(*group, strict=True))
        if exact.dtype.kind != "f":
            error += np.count_nonzero(exact != found)
            variance += sum(np.count_nonzero(exact != row) for row in exact) / (len(exact) - 1) / 2
            continue
        is_number = np.isfinite(exact)
        counts, exact = is_number.sum(0), np.where(is_number, exact, 0)
        squares = np.square((exact - exact.sum(0) / counts.clip(1)) * is_number).sum(0)
        variance += float((squares * counts / (counts - 1).clip(1)).sum())
        error += float(np.square(np.where(is_number, found, 0) - exact).sum())
    if not variance:
        return None
    return math.inf if math.isnan(error) else math.sqrt(error / variance)


def _numbers(value: Value, result: Array) -> Array:
    real = dequantized(result, value.quantization) if result.dtype.kind in "iu" else None
    flat = (result if real is None else real).reshape(-1)
    flat = flat[:: (flat.size - 1) // _SAMPLED | 1]
    return flat.astype(np.float64) if flat.dtype.kind == "f" else flat
