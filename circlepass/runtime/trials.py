"""Runs a model on trial inputs in the child process, and collects its tensors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from itertools import islice
from typing import NamedTuple

from circlepass.formats import tensor_numbers
from circlepass.graph import Array, Graph, Model, Value
from circlepass.limits import MAX_TENSOR_BYTES
from circlepass.runtime.child import Child, RunFailure
from circlepass.runtime.given import Given
from circlepass.runtime.inputs import Entry, Inputs, entries, generated
from circlepass.runtime.reference import runnable

_TRIALS = 3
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


class Runs(NamedTuple):
    trials: list[Trial]
    """Those that ran."""
    results: dict[Place, Array]
    errors: dict[str | None, str]
    """The first for each signature."""


class Runner:
    """One model in a file. `probes` name the inner tensors to sample besides the outputs."""

    def __init__(self, child: Child, model: Model, path: str, probes: Collection[str]) -> None:
        self._child, self._path, self._probes = child, path, probes
        self._entries = {entry.signature: entry for entry in entries(model)}

    def search(self, kernels: str, ways: list[Entry], given: Given) -> Runs:
        """Run it on inputs that it takes. Other dynamic sizes replace those that fail."""

        def source(entry: Entry) -> Iterator[Inputs]:
            if entry.signature not in given:
                return generated(entry)
            return iter(
                [given[entry.signature]] * (2 if kernels == "plain" and self._probes else 1)
            )

        sources, runs = [(entry, source(entry)) for entry in ways], Runs([], {}, {})
        while True:
            counts = Counter(trial.entry.signature for trial in runs.trials)
            # State carries over from one call to the next, so all that are kept run in one go.
            tried = runs.trials + [
                Trial(entry, inputs)
                for entry, remaining in sources
                for inputs in islice(remaining, _TRIALS - counts[entry.signature])
            ]
            if not tried:
                raise RunFailure(next(iter(runs.errors.values())))
            latest = self.run(kernels, tried)
            runs = latest._replace(errors=latest.errors | runs.errors)
            if not latest.errors:
                return runs

    def run(self, kernels: str, trials: list[Trial]) -> Runs:
        unprobed = set(self._entries) if kernels == "plain" else set()
        calls = []
        for entry, inputs in trials:
            # Keeping inner tensors stops operators from working in place, as they do for users.
            # So only each signature's first trial keeps them.
            own = self._entries[entry.signature]
            probes = self._probe_numbers(own.graph) if entry.signature in unprobed else {}
            unprobed.discard(entry.signature)
            calls.append((entry.signature, inputs, own.number, probes))
        answers = self._child.request(
            "run", path=self._path, xnnpack=kernels == "xnnpack", calls=calls
        )
        runs = Runs([], {}, {})
        for number, (trial, (error, found)) in enumerate(zip(trials, answers, strict=True)):
            signature = trial.entry.signature
            if error is not None:
                runs.errors.setdefault(signature, error)
                continue
            runs.trials.append(trial)
            for is_output, arrays in ((False, found[1]), (True, found[0])):
                for key, array in arrays.items():
                    runs.results[Place(kernels, number, signature, key, is_output)] = array
        return runs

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


def prepared(model: Model, runtime: str) -> Model:
    """`model` as the runtime can load it."""
    for graph in model.graphs:
        for value in graph.values:
            if value.buffer is None and not value.opaque and _bytes(value) > MAX_TENSOR_BYTES:
                raise RunFailure(
                    f"tensor {value.name!r} needs {_bytes(value):,} bytes; "
                    f"the limit is {MAX_TENSOR_BYTES:,}"
                )
    return runnable(model, keep_circle=runtime == "onert")


def _bytes(value: Value) -> int:
    return abs(math.prod(value.shape or ())) * (value.dtype.bits or 8) // 8
