"""Runs a model on trial inputs in the child process, and collects its tensors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TypeAlias

from circlepass.ir import Array, Model, Value
from circlepass.limits import MAX_TENSOR_BYTES
from circlepass.runtime.child import Child, OutOfTime, RunFailure
from circlepass.runtime.float_layers import WithFloatLayers
from circlepass.runtime.inputs import Entry
from circlepass.runtime.parts import lacks_kernels

_KEPT_BYTES = 1 << 30
"""Inner tensors are observed only where the interpreter can keep them all in this much memory."""


@dataclass(frozen=True, eq=False)
class Trial:
    entry_id: int
    """The number of the entry point that the trial calls."""
    inputs: Sequence[Array]


Results: TypeAlias = dict[Trial, list[Array]]


class Runner:
    """Runs one model through its entry points."""

    def __init__(self, child: Child, model: Model, entry_points: Sequence[Entry]) -> None:
        computed = [v for g in model.graphs for v in g.values if v.buffer is None and not v.opaque]
        largest = max(computed, key=_bytes, default=None)
        if largest and _bytes(largest) > MAX_TENSOR_BYTES:
            raise RunFailure(
                f"tensor {largest.name!r} needs {_bytes(largest):,} bytes; "
                f"the limit is {MAX_TENSOR_BYTES:,}"
            )
        self._can_observe = "plain" in child.kernels and sum(map(_bytes, computed)) <= _KEPT_BYTES
        self.entry_points, self._program = entry_points, child.program(model)
        float_layers = isinstance(model, WithFloatLayers)
        self._request = partial(child.request, flex=lacks_kernels(model), float_layers=float_layers)

    def run(self, kernels: str, trials: Sequence[Trial]) -> Results:
        """State carries over from one trial to the next."""
        results, errors = self._attempt(kernels, trials)
        if errors:
            raise RunFailure(next(iter(errors.values())))
        return results

    def search(
        self, kernels: str, candidates: Sequence[Iterator[Trial]], count: int
    ) -> tuple[Results, dict[int, str]]:
        """Run up to `count` working trials for each entry point. Return the first error of each."""
        results: Results = {}
        errors: dict[int, str] = {}
        while True:
            counts = Counter(trial.entry_id for trial in results)
            more = [islice(each, count - counts[n]) for n, each in enumerate(candidates)]
            # All that are kept run again, so that the other model can repeat the very sequence.
            trials = [*results, *(trial for each in more for trial in each)]
            if not trials:
                raise RunFailure(next(iter(errors.values())))
            results, latest = self._attempt(kernels, trials)
            errors = latest | errors
            if not latest:
                return results, errors

    def observe(
        self, wanted: Mapping[Trial, Collection[int]], most: int | None = None
    ) -> list[dict[int, Array]]:
        """Return each trial's inner tensors by number, sampled down to `most` elements each."""
        entry_points = [self.entry_points[trial.entry_id] for trial in wanted]
        calls = [
            (*self._call(trial), entry.number, list(numbers))
            for entry, (trial, numbers) in zip(entry_points, wanted.items(), strict=True)
        ]
        try:
            if self._can_observe:
                return list(self._request("observe", [self._program], calls=calls, most=most))
        except OutOfTime:
            raise
        except RunFailure:
            pass  # Only XNNPACK runs it, or it does not run at all.
        return [{} for _ in calls]

    def _call(self, trial: Trial) -> tuple[str | None, dict[int | str, Array]]:
        entry = self.entry_points[trial.entry_id]
        return entry.signature, dict(zip(entry.inputs, trial.inputs, strict=True))

    def _attempt(self, kernels: str, trials: Sequence[Trial]) -> tuple[Results, dict[int, str]]:
        answers = self._request(
            "run", [self._program], xnnpack=kernels == "xnnpack", calls=[*map(self._call, trials)]
        )
        results: Results = {}
        errors: dict[int, str] = {}
        for trial, (error, outputs) in zip(trials, answers, strict=True):
            if error is None:
                results[trial] = [outputs[key] for key in self.entry_points[trial.entry_id].outputs]
            else:
                errors.setdefault(trial.entry_id, error)
        return results, errors


def _bytes(value: Value) -> int:
    return abs(math.prod(value.dims)) * (value.dtype.bits or 8) // 8
