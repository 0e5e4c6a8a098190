"""Times models side by side in the interpreter, with XNNPACK."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from circlepass.errors import ModelError
from circlepass.ir import Graph, Model
from circlepass.ir.copying import Copier, model_of
from circlepass.runtime.child import Child, Program, RunFailure
from circlepass.runtime.inputs import Entry, Inputs, entries, generated
from circlepass.runtime.profile import operator_seconds
from circlepass.runtime.reference import has_erf, runnable
from circlepass.runtime.samples import InputSource, picked_samples

_MIN_ROUNDS, _ROUND_SECONDS = 15, 0.005


@dataclass
class Timing:
    """`error` is set for a model that does not run, and the figures for one that does."""

    milliseconds: float | None = None
    spread: tuple[float, float] | None = None
    """The lower and upper quartiles of the time."""
    cpu_milliseconds: float | None = None
    """The CPU time of all threads together."""
    partitions: int | None = None
    outside: dict[str, int] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)
    """Each kind of operator's share of the time, from the largest."""
    notes: list[str] = field(default_factory=list)
    error: str | None = None


@dataclass
class Comparison:
    """The models' times for one signature."""

    models: list[Timing]
    signature: str | None = None
    rounds: int = 0
    speedup: float | None = None
    """The first model's time over the second's: the median of the rounds' ratios."""
    speedup_spread: tuple[float, float] | None = None
    cpu_speedup: float | None = None
    cpu_speedup_spread: tuple[float, float] | None = None


@dataclass
class Benchmark(Comparison):
    """The times for all signatures. Its own figures are those of the main graph."""

    threads: int = 1
    other_signatures: list[Comparison] = field(default_factory=list)


@dataclass
class _Runnable:
    timing: Timing
    model: Model
    program: Program
    inputs: Inputs


def benchmark(
    models: Sequence[Model],
    inputs: InputSource | None = None,
    threads: int = 1,
    seconds: float = 3.0,
    profiles: bool = True,
) -> Benchmark:
    """Time the models. Each round runs all of them, so that a slow spell hits them alike."""
    main_keys = [each.key for each in models[0].signatures if each.graph is models[0].main]
    timings = [Timing(notes=_notes(model)) for model in models]
    result = Benchmark(timings, next(iter(main_keys), None), threads=threads)
    keys = {each.signature: None for model in models for each in entries(model)[1:]}
    result.other_signatures = [
        Comparison([Timing() for _ in models], key) for key in keys if key not in main_keys
    ]
    share = seconds / (1 + len(result.other_signatures))
    with Child() as child:
        for comparison in (result, *result.other_signatures):
            key = None if comparison is result else comparison.signature
            ready = _prepared(child, comparison, models, key, inputs)
            if comparison is result and not ready:
                raise ModelError(f"the model does not run: {result.models[0].error}")
            if ready:
                _measure(child, comparison, ready, threads, share)
            if profiles:
                for each in ready:
                    _profile(child, each, threads)
    return result


def _prepared(
    child: Child,
    comparison: Comparison,
    models: Sequence[Model],
    signature: str | None,
    source: InputSource | None,
) -> list[_Runnable]:
    """The models that run. For the main graphs, `signature` is None."""
    having = [(model, graph) for model in models if (graph := _graph(model, signature)) is not None]
    # Where one model has its shapes fixed, the other runs at those.
    shaped = min(having, key=lambda each: _entry(*each).is_dynamic)
    ready = []
    for model, timing in zip(models, comparison.models, strict=True):
        if (graph := _graph(model, signature)) is None:
            timing.error = "it has no such signature"
            continue
        try:
            alone = model if signature is None else model_of(Copier().graph(graph), model.format)
            stand_in = runnable(alone, erf=lambda op, node: op.TANH(node.inputs[0]))
            program = child.program(stand_in)
            like = shaped if _entry(model, graph).is_dynamic else (model, graph)
            inputs = _working_inputs(child, program, *like, source)
            ready.append(_Runnable(timing, stand_in, program, inputs))
        except RunFailure as failure:
            timing.error = str(failure)
    return ready


def _graph(model: Model, signature: str | None) -> Graph | None:
    if signature is None:
        return model.main
    return next((each.graph for each in model.signatures if (each.key or "") == signature), None)


def _entry(model: Model, graph: Graph) -> Entry:
    return next(each for each in entries(model) if each.graph is graph)


def _working_inputs(
    child: Child, program: Program, model: Model, graph: Graph, source: InputSource | None
) -> Inputs:
    """Find inputs that run, keyed by position, as the graph takes them when it runs alone."""
    entry, given, failure = _entry(model, graph), picked_samples(source, model), None
    for named in given.get(entry.signature) or generated(entry):
        inputs: Inputs = {graph.inputs.index(entry.inputs[key]): named[key] for key in named}
        ((error, _),) = child.request("run", [program], xnnpack=True, calls=[(None, inputs)])
        if error is None:
            return inputs
        failure = failure or error
    raise RunFailure(failure)


def _measure(
    child: Child, comparison: Comparison, ready: list[_Runnable], threads: int, seconds: float
) -> None:
    try:
        measured: list[dict[str, Any]] = child.request(
            "measure",
            [each.program for each in ready],
            seconds,
            inputs=[each.inputs for each in ready],
            threads=threads,
            seconds=seconds,
            rounds=_MIN_ROUNDS,
            round_seconds=_ROUND_SECONDS,
        )
    except RunFailure as failure:
        raise ModelError(f"the model could not be timed: {failure}") from None
    for timing, found in zip((each.timing for each in ready), measured, strict=True):
        timing.milliseconds, timing.spread = _quartiles(np.multiply(found["wall"], 1000))
        timing.cpu_milliseconds = 1000 * float(np.median(found["cpu"]))
        timing.partitions = found["partitions"]
        timing.outside = dict(Counter(found["outside"]).most_common())
        comparison.rounds = len(found["wall"])
    if len(measured) == 2:
        wall, cpu = (np.divide(measured[0][key], measured[1][key]) for key in ("wall", "cpu"))
        comparison.speedup, comparison.speedup_spread = _quartiles(wall)
        comparison.cpu_speedup, comparison.cpu_speedup_spread = _quartiles(cpu)


def _profile(child: Child, run: _Runnable, threads: int) -> None:
    totals: dict[str, float] = defaultdict(float)
    try:
        for node, seconds in operator_seconds(child, run.model, run.inputs, threads).items():
            totals[node.kind] += seconds
    except RunFailure as failure:
        run.timing.notes.append(f"Its operators could not be timed alone: {failure}")
    if whole := sum(totals.values()):
        largest_first = sorted(totals, key=totals.__getitem__, reverse=True)
        run.timing.shares = {kind: totals[kind] / whole for kind in largest_first}


def _notes(model: Model) -> list[str]:
    notes = []
    if has_erf(model):
        notes.append("LiteRT has no Erf: it was timed with TANH in each Erf's place.")
    if model.format == "circle":
        notes.append(
            "It cannot run as it is: timed as .tflite, with Circle's own operators lowered."
        )
    return notes


def _quartiles(samples: Any) -> tuple[float, tuple[float, float]]:
    low, middle, high = map(float, np.quantile(samples, [0.25, 0.5, 0.75]))
    return middle, (low, high)
