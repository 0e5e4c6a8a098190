"""Runs one model as the reference, and compares others with it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import tee

from circlepass.ir import Array, Model, Value
from circlepass.runtime.child import Child, OutOfTime, RunFailure
from circlepass.runtime.inputs import Entry
from circlepass.runtime.trials import Results, Runner, Trial
from circlepass.verify.metrics.closeness import (
    TOLERANCE,
    Gap,
    Movement,
    gap_between,
    is_biased,
    movement_of,
    varies,
)
from circlepass.verify.metrics.magnitudes import Magnitudes


@dataclass(frozen=True, eq=False)
class Reading:
    """One output in one trial."""

    kernels: str
    trial: Trial
    output: int
    result: Array | None
    """The other model's result, which is kept only where it is not close."""
    gap: Gap
    movement: Movement
    """The distance from the reference's result with the same kernels."""
    is_biased: bool = False

    @property
    def is_close(self) -> bool:
        return not self.gap.share and not self.is_biased


class Comparison:
    """The reference model's results. Raises RunFailure if no kind of kernels runs it."""

    def __init__(
        self,
        child: Child,
        reference: Model,
        entry_points: Sequence[Entry],
        draws: Callable[[Entry], Iterable[Sequence[Array]]],
        counts: tuple[int, int],
        tolerances: Mapping[Value, float] | None = None,
        skips_nan: bool = False,
    ) -> None:
        """`counts` are the trials per entry point with the plain kernels, and with XNNPACK."""
        self.child, self.reference, self.entry_points = child, reference, entry_points
        self.runner = Runner(child, reference, entry_points)
        self._tolerances, self._skips_nan = tolerances or {}, skips_nan
        self._outputs = [list(entry.outputs.values()) for entry in entry_points]
        self.expected: dict[str, Results] = {}
        self.skipped: dict[str, str] = {}
        """The kernels and signatures with which the reference does not run, and why."""
        plan = {k: n for k, n in zip(("plain", "xnnpack"), counts, strict=True) if n}
        plan = plan if "plain" in child.kernels else dict.fromkeys(child.kernels, max(counts))
        candidates = [tee(_trials(n, draws(e)), len(plan)) for n, e in enumerate(entry_points)]
        for place, (kernels, count) in enumerate(plan.items()):
            try:
                self._search(kernels, [each[place] for each in candidates], count)
            except OutOfTime:
                raise
            except RunFailure as failure:
                self.skipped[f"the {kernels} kernels"] = str(failure)
        if not self.expected:
            raise RunFailure(next(iter(self.skipped.values())))
        self.trials = {
            trial: outputs for each in self.expected.values() for trial, outputs in each.items()
        }
        """The trials that ran, with their results."""
        self._sizes: dict[tuple[int, int], Magnitudes] = {}
        self._by_entry: dict[int, list[Trial]] = {}
        for trial in self.trials:
            self._by_entry.setdefault(trial.entry_id, []).append(trial)

    @property
    def outputs_vary(self) -> bool:
        return all(
            varies([self.trials[trial][output] for trial in trials])
            for entry_id, trials in self._by_entry.items()
            for output in range(len(self._outputs[entry_id]))
        )

    def against(self, runner: Runner) -> list[Reading]:
        """Raises RunFailure if the other model does not run where the reference did."""
        readings = []
        for kernels, expected in self.expected.items():
            results = runner.run(kernels, list(expected))
            for entry_id, trials in self._by_entry.items():
                ran = [trial for trial in trials if trial in results]
                for output in range(len(self._outputs[entry_id])):
                    readings += self._read(kernels, {t: results[t][output] for t in ran}, output)
        return readings

    def gap(self, trial: Trial, output: int, old: Array, new: Array, margin: float = 1) -> Gap:
        if old is new or (old.shape == new.shape and old.dtype == new.dtype and (old == new).all()):
            return Gap()
        value, sizes = self.value(trial, output), self._magnitudes(trial.entry_id, output)
        measured = partial(
            gap_between,
            old,
            new,
            tolerance=self.tolerance(value),
            is_quantized=value.is_quantized,
            skips_nan=self._skips_nan,
            margin=margin,
        )
        gap = measured(sizes.of_tensor(trial))
        # Most results would be close enough even if all their channels were the smallest.
        may_show = margin * gap.error.relative > sizes.least_share * self.tolerance(value)
        is_alike = old.dtype.kind in "fc" and old.shape == self.trials[trial][output].shape
        return measured(sizes.of_channels(trial)) if may_show and is_alike else gap

    def value(self, trial: Trial, output: int) -> Value:
        return self._outputs[trial.entry_id][output]

    def tolerance(self, value: Value) -> float:
        return self._tolerances.get(value, TOLERANCE)

    def describe(self, reading: Reading) -> str:
        value, error = self.value(reading.trial, reading.output), reading.gap.error
        if not reading.gap.share:
            return "is off by a step in one direction, which rounding cannot explain"
        if not value.dtype.is_float:
            return (
                f"differs in {reading.gap.share:.2%} of its elements, by up to {error.absolute:.3g}"
            )
        return (
            f"differs by {error.absolute:.3g} "
            f"(relative {error.relative:.2g}, tolerance {self.tolerance(value):g})"
        )

    def _search(self, kernels: str, candidates: list[Iterator[Trial]], count: int) -> None:
        self.expected[kernels], errors = self.runner.search(kernels, candidates, count)
        for n in errors.keys() - {trial.entry_id for trial in self.expected[kernels]}:
            self.skipped[f"signature {self.entry_points[n].signature or 'main'}"] = errors[n]

    def _read(self, kernels: str, results: dict[Trial, Array], output: int) -> list[Reading]:
        olds, gaps, movements = [], [], []
        for trial, new in results.items():
            old = self.expected[kernels][trial][output]
            gap = self.gap(trial, output, old, new)
            movements.append(movement_of(self.value(trial, output), old, new, gap))
            # Either kind of kernels gets some graphs wrong or rounds in its own way, and a rewrite
            # can move an operator from one to the other.
            if gap.share or (gap.error.relative and old.dtype.kind != "f"):
                for other in (r[trial][output] for r in self.expected.values() if trial in r):
                    if other is not old and (closer := self.gap(trial, output, other, new)) < gap:
                        old, gap = other, closer
            olds.append(old)
            gaps.append(gap)
        biased = (
            any(gap.error.absolute for gap in gaps)
            and self.value(next(iter(results)), output).is_quantized
            and is_biased(olds, list(results.values()))
        )
        return [
            Reading(
                kernels, trial, output, new if gap.share or biased else None, gap, moved, biased
            )
            for (trial, new), gap, moved in zip(results.items(), gaps, movements, strict=True)
        ]

    def _magnitudes(self, entry_id: int, output: int) -> Magnitudes:
        if (entry_id, output) not in self._sizes:
            results = {trial: self.trials[trial][output] for trial in self._by_entry[entry_id]}
            self._sizes[entry_id, output] = Magnitudes(results)
        return self._sizes[entry_id, output]


def work_of(model: Model) -> int:
    """A rough measure of what one run costs: the elements of all tensors."""
    return sum(abs(math.prod(v.dims)) for graph in model.graphs for v in graph.values)


def _trials(entry_id: int, draws: Iterable[Sequence[Array]]) -> Iterator[Trial]:
    return (Trial(entry_id, inputs) for inputs in draws)
