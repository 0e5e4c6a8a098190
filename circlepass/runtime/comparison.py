"""Runs one model as the reference, and holds others against it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from circlepass.formats import tensor_numbers
from circlepass.graph import Array, Graph, Model, Value
from circlepass.limits import MAX_TENSOR_BYTES
from circlepass.runtime import closeness
from circlepass.runtime.child import Child, OutOfTime, RunFailure
from circlepass.runtime.given import Given
from circlepass.runtime.inputs import Entry, Inputs, entries, generated
from circlepass.runtime.reference import runnable

_TRIALS = 3
_JITTERS = 3
_NOISE_MARGIN = 4
_KEPT_BYTES = 1 << 30
"""Inner tensors are sampled only where the interpreter can keep them all in this much memory."""


class Place(NamedTuple):
    """One tensor in one trial."""

    kernels: str
    trial: int
    signature: str | None
    key: int | str
    is_output: bool

    @property
    def tensor(self) -> Hashable:
        """The same in every trial."""
        return self.signature, self.key, self.is_output


class Trial(NamedTuple):
    entry: Entry
    inputs: Inputs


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
        self._reference = self._prepared(reference)
        self.tolerance = closeness.tolerance_for(reference)
        self.skipped: dict[str, str] = {}
        """The kernels and signatures with which the reference does not run, and why."""
        self.trials: dict[str, list[Trial]] = {}
        self._expected: dict[Place, Array] = {}
        kinds = ("onert",) if child.runtime == "onert" else ("plain", "xnnpack")
        with child.file_of(self._reference) as path:
            for kernels in kinds:
                try:
                    self._find_trials(path, kernels, entries(shapes_from or reference), given or {})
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
            results = self._results(self._prepared(model), self.trials)
        except OutOfTime:
            raise
        except RunFailure as failure:
            return Difference(failure=str(failure))
        difference = Difference()
        for place, error in self._errors(results):
            if place.is_output:
                difference.largest = closeness.Error(*map(max, difference.largest, error))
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

    def _prepared(self, model: Model) -> Model:
        for graph in model.graphs:
            for value in graph.values:
                if value.buffer is None and _bytes(value) > MAX_TENSOR_BYTES:
                    raise RunFailure(
                        f"tensor {value.name!r} needs {_bytes(value):,} bytes; "
                        f"the limit is {MAX_TENSOR_BYTES:,}"
                    )
        return runnable(model, keep_circle=self._child.runtime == "onert")

    def _find_trials(self, path: str, kernels: str, ways: list[Entry], given: Given) -> None:
        """Keep the inputs on which the reference runs. Other dynamic sizes replace failed ones."""
        repeats = 2 if kernels == "plain" and self._probes else 1
        sources = {
            entry.signature: iter([given[entry.signature]] * repeats)
            if entry.signature in given
            else generated(entry)
            for entry in ways
        }
        kept: list[Trial] = []
        errors: dict[str | None, str] = {}
        while True:
            counts = Counter(trial.entry.signature for trial in kept)
            fresh = [
                Trial(entry, inputs)
                for entry in ways
                for inputs in islice(sources[entry.signature], _TRIALS - counts[entry.signature])
            ]
            # State carries over from one call to the next, so all that are kept run in one go.
            tried = kept + fresh
            answers = self._run(path, self._reference, kernels, tried) if tried else []
            kept = [trial for trial, (error, _) in zip(tried, answers, strict=True) if not error]
            for trial, (error, _) in zip(tried, answers, strict=True):
                if error:
                    errors.setdefault(trial.entry.signature, error)
            if len(kept) == len(tried):
                break
        if not kept:
            raise RunFailure(next(iter(errors.values())))
        for signature in errors.keys() - {trial.entry.signature for trial in kept}:
            self.skipped[f"signature {signature or 'main'}"] = errors[signature]
        self.trials[kernels] = kept
        self._expected |= _by_place(kernels, kept, answers)

    def _run(self, path: str, model: Model, kernels: str, trials: list[Trial]) -> list[_Answer]:
        graphs = {entry.signature: entry for entry in entries(model)}
        unprobed = set(graphs) if kernels == "plain" else set()
        calls = []
        for entry, inputs in trials:
            # Keeping inner tensors stops operators from working in place, as they do for users.
            # So only each signature's first trial keeps them.
            own = graphs[entry.signature]
            probes = self._probe_numbers(own.graph) if entry.signature in unprobed else {}
            unprobed.discard(entry.signature)
            calls.append((entry.signature, inputs, own.number, probes))
        answers: list[_Answer] = self._child.request(
            "run", path=path, xnnpack=kernels == "xnnpack", calls=calls
        )
        return answers

    def _probe_numbers(self, graph: Graph) -> dict[str, int]:
        computed = [value for node in graph.nodes for value in node.outputs]
        if not self._probes or sum(map(_bytes, computed)) > _KEPT_BYTES:
            return {}
        counts, numbers = Counter(value.name for value in computed), tensor_numbers(graph)
        return {
            str(value.name): numbers[value]
            for value in computed
            if value.name in self._probes and counts[value.name] == 1 and value.dtype.is_float
        }

    def _results(self, model: Model, trials: dict[str, list[Trial]]) -> dict[Place, Array]:
        results: dict[Place, Array] = {}
        with self._child.file_of(model) as path:
            for kernels, each in trials.items():
                answers = self._run(path, model, kernels, each)
                if failure := next((error for error, _ in answers if error), None):
                    raise RunFailure(failure)
                results |= _by_place(kernels, each, answers)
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


_Answer = tuple[str | None, tuple[dict[int | str, Array], dict[str, Array]]]


def _by_place(kernels: str, trials: list[Trial], answers: list[_Answer]) -> dict[Place, Array]:
    return {
        Place(kernels, trial, trials[trial].entry.signature, key, is_output): array
        for trial, (_, (outputs, samples)) in enumerate(answers)
        for is_output, arrays in ((False, samples), (True, outputs))
        for key, array in arrays.items()
    }


def _bytes(value: Value) -> int:
    count = 1
    for size in value.shape or ():
        count *= abs(size)
    return count * (value.dtype.bits or 8) // 8
