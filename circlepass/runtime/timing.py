"""Times models side by side in the interpreter, with XNNPACK."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from circlepass.errors import ModelError
from circlepass.ir import Model
from circlepass.runtime.child import Child, Program, RunFailure
from circlepass.runtime.given import InputSource, given_inputs
from circlepass.runtime.inputs import Inputs, entries, generated
from circlepass.runtime.reference import has_erf, runnable

_MIN_ROUNDS = 15


@dataclass
class Timing:
    """`error` is set for a model that does not run, and the figures for one that does."""

    milliseconds: float | None = None
    spread: tuple[float, float] | None = None
    """The quartiles."""
    partitions: int | None = None
    outside: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    error: str | None = None


@dataclass
class Benchmark:
    models: list[Timing]
    threads: int
    rounds: int = 0
    speedup: float | None = None
    """The first model's time over the second's: the median of the rounds' ratios."""
    speedup_spread: tuple[float, float] | None = None


def benchmark(
    models: Sequence[Model],
    inputs: InputSource | None = None,
    runtime: str = "litert",
    threads: int = 1,
    seconds: float = 3.0,
) -> Benchmark:
    """Each round runs every model's main graph, so that a slow spell hits them all alike."""
    result = Benchmark([Timing(notes=_notes(model)) for model in models], threads)
    # Where one model has its shapes fixed, the other runs at those.
    shaped = min(models, key=lambda model: entries(model)[0].is_dynamic)
    with Child(runtime) as child:
        programs, feeds, timings = [], [], []
        for model, timing in zip(models, result.models, strict=True):
            try:
                stand_in = runnable(model, erf=lambda op, node: op.TANH(node.inputs[0]))
                program = child.program(stand_in)
                source = shaped if entries(model)[0].is_dynamic else model
                feeds.append(_working_inputs(child, program, source, inputs))
                programs.append(program)
                timings.append(timing)
            except RunFailure as failure:
                timing.error = str(failure)
        if not programs:
            raise ModelError(f"the model does not run: {result.models[0].error}")
        try:
            measured = child.request(
                "measure",
                programs,
                seconds,
                inputs=feeds,
                threads=threads,
                seconds=seconds,
                rounds=_MIN_ROUNDS,
            )
        except RunFailure as failure:
            raise ModelError(f"the model could not be timed: {failure}") from None
    for timing, (times, partitions, outside) in zip(timings, measured, strict=True):
        timing.milliseconds, timing.spread = _quartiles(np.multiply(times, 1000).tolist())
        timing.partitions, timing.outside = partitions, dict(Counter(outside).most_common())
        result.rounds = len(times)
    if len(measured) == 2:
        ratios = np.divide(measured[0][0], measured[1][0]).tolist()
        result.speedup, result.speedup_spread = _quartiles(ratios)
    return result


def _working_inputs(
    child: Child, program: Program, model: Model, source: InputSource | None
) -> Inputs:
    given, failure = given_inputs(source, model), None
    for inputs in [given[None]] if None in given else generated(entries(model)[0]):
        ((error, _),) = child.request("run", [program], xnnpack=True, calls=[(None, inputs)])
        if error is None:
            return inputs
        failure = failure or error
    raise RunFailure(failure)


def _notes(model: Model) -> list[str]:
    notes = []
    if has_erf(model):
        notes.append(
            "It cannot run as it is, for want of Erf: timed with TANH in each Erf's place."
        )
    if model.format == "circle":
        notes.append(
            "It cannot run as it is: timed as .tflite, with Circle's own operators lowered."
        )
    return notes


def _quartiles(samples: list[float]) -> tuple[float, tuple[float, float]]:
    low, middle, high = map(float, np.quantile(samples, [0.25, 0.5, 0.75]))
    return middle, (low, high)
