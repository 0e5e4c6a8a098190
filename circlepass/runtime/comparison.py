"""Runs one model as the reference, and holds others against it."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from circlepass.graph import Array, Model
from circlepass.runtime import closeness
from circlepass.runtime.child import Child, OutOfTime, RunFailure
from circlepass.runtime.given import Given
from circlepass.runtime.inputs import entries
from circlepass.runtime.trials import Place, Runner, Runs, Trial, prepared

_JITTERS = 3
_NOISE_MARGIN = 4


@dataclass
class Difference:
    largest: closeness.Error = field(default=closeness.Error(0.0, 0.0))
    """Of the outputs."""
    beyond: list[tuple[Place, closeness.Error]] = field(default_factory=list)
    """The tensors that are past the tolerance, inner ones first and in execution order."""
    failure: str | None = None
    """Why the model did not run, although the reference did."""


class Comparison:
    """Raises RunFailure if the reference runs with no kernels, or gives nothing but NaN."""

    def __init__(
        self,
        child: Child,
        reference: Model,
        given: Given | None = None,
        probes: Collection[str] = (),
        shapes_from: Model | None = None,
    ) -> None:
        """`probes` name the inner tensors to compare too, where both models have them."""
        self._child, self._probes = child, set(probes)
        self._reference = prepared(reference, child.runtime)
        self.tolerance = closeness.tolerance_for(reference)
        self.skipped: dict[str, str] = {}
        """The kernels and signatures with which the reference does not run, and why."""
        self.trials: dict[str, list[Trial]] = {}
        self._expected: dict[Place, Array] = {}
        ways = entries(shapes_from or reference)
        kinds = ("onert",) if child.runtime == "onert" else ("plain", "xnnpack")
        with child.file_of(self._reference) as path:
            runner = Runner(child, self._reference, path, self._probes)
            for kernels in kinds:
                try:
                    self._keep(kernels, runner.search(kernels, ways, given or {}))
                except OutOfTime:
                    raise
                except RunFailure as failure:
                    self.skipped[f"the {kernels} kernels"] = str(failure)
        if not self.trials:
            raise RunFailure(next(iter(self.skipped.values())))
        outputs = (array for place, array in self._expected.items() if place.is_output)
        if not any(map(closeness.is_informative, outputs)):
            raise RunFailure("it gives no finite output on these inputs")

    @property
    def signatures(self) -> list[str | None]:
        found = (trial.entry.signature for trials in self.trials.values() for trial in trials)
        return list(dict.fromkeys(found))

    def against(self, model: Model) -> Difference:
        try:
            results = self._results(prepared(model, self._child.runtime), self.trials)
        except OutOfTime:
            raise
        except RunFailure as failure:
            return Difference(failure=str(failure))
        difference = Difference()
        for place, error in self._errors(results):
            if place.is_output:
                difference.largest = difference.largest.joined(error)
            floor = 0 if place.is_output else closeness.INNER_FLOOR
            if error.relative > self.tolerance and error.absolute > floor:
                difference.beyond.append((place, error))
        return difference

    def unexplained(self, difference: Difference) -> list[tuple[Place, closeness.Error]]:
        """What is past the tolerance, and also past the reference's own answer to rounding."""
        return [
            (place, error)
            for place, error in difference.beyond
            if not error.relative < _NOISE_MARGIN * self._noise.get(place.tensor, 0.0)
        ]

    def rejects(self, difference: Difference) -> bool:
        return difference.failure is not None or bool(self.unexplained(difference))

    def describe(self, difference: Difference) -> str:
        if difference.failure is not None:
            return f"the result does not run ({difference.failure})"
        place, error = max(self.unexplained(difference), key=lambda each: each[0].is_output)
        return (
            f"{'output' if place.is_output else 'tensor'} {self.name_of(place)!r} differs by "
            f"{error.absolute:.3g} (relative {error.relative:.2g}, tolerance {self.tolerance:g})"
        )

    def name_of(self, place: Place) -> str:
        if not place.is_output:
            return str(place.key)
        return self.trials[place.kernels][place.trial].entry.outputs[place.key].name or str(
            place.key
        )

    @cached_property
    def _typical(self) -> dict[Hashable, float]:
        """Over all trials, since in one of them a small tensor may hold nothing but rounding."""
        sizes: dict[Hashable, float] = {}
        for place, array in self._expected.items():
            sizes[place.tensor] = max(sizes.get(place.tensor, 0.0), closeness.typical_size(array))
        return sizes

    @cached_property
    def _noise(self) -> dict[Hashable, float]:
        """A model that quantizes, cancels or picks a maximum turns tiny changes into large ones."""
        rng, amount = np.random.default_rng(0), self.tolerance / 8
        noise: dict[Hashable, float] = {}
        for _ in range(_JITTERS):
            trials = {
                kernels: [Trial(e, closeness.jittered_inputs(i, amount, rng)) for e, i in each]
                for kernels, each in self.trials.items()
            }
            try:
                results = self._results(
                    closeness.jittered_model(self._reference, amount, rng), trials
                )
            except RunFailure:
                continue
            for place, error in self._errors(results):
                if error.relative < np.inf:
                    noise[place.tensor] = max(noise.get(place.tensor, 0.0), error.relative)
        return noise

    def _keep(self, kernels: str, runs: Runs) -> None:
        self.trials[kernels] = runs.trials
        self._expected |= runs.results
        for signature, error in runs.errors.items():
            if all(trial.entry.signature != signature for trial in runs.trials):
                self.skipped[f"signature {signature or 'main'}"] = error

    def _results(self, model: Model, trials: dict[str, list[Trial]]) -> dict[Place, Array]:
        results: dict[Place, Array] = {}
        with self._child.file_of(model) as path:
            runner = Runner(self._child, model, path, self._probes)
            for kernels, each in trials.items():
                runs = runner.run(kernels, each)
                if runs.errors:
                    raise RunFailure(next(iter(runs.errors.values())))
                results |= runs.results
        return results

    def _errors(self, results: dict[Place, Array]) -> Iterator[tuple[Place, closeness.Error]]:
        for place in filter(results.__contains__, self._expected):
            outputs = self.trials[place.kernels][place.trial].entry.outputs
            is_quantized = place.is_output and outputs[place.key].quantization is not None
            distance = partial(
                closeness.error_between,
                new=results[place],
                typical=self._typical[place.tensor],
                is_quantized=is_quantized,
            )
            error = distance(self._expected[place])
            # The plain kernels get some graphs wrong by working in place. A rewrite can end that.
            other = self._expected.get(place._replace(kernels="xnnpack"))
            if error.relative > self.tolerance and place.kernels == "plain" and other is not None:
                error = min(error, distance(other))
            yield place, error
