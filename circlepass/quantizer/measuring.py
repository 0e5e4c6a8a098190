"""Runs models on samples in the child process, and tells how far they are from the float one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import TypeAlias

import numpy as np

from circlepass.errors import UsageError
from circlepass.ir import Array, Model, Value
from circlepass.ir.constants import dequantized
from circlepass.ir.copying import as_tflite, copy_model
from circlepass.ops.quantization import quant_params
from circlepass.quantizer.layers import FILL
from circlepass.runtime.child import Child
from circlepass.runtime.destination import Unavailable, deploy, destination, fix_sizes
from circlepass.runtime.given import Given
from circlepass.runtime.inputs import Entry, entries
from circlepass.runtime.trials import Runner, Trial
from circlepass.targets.target import Target
from circlepass.verify.metrics.comparable import as_stored

Outputs: TypeAlias = list[dict[str, Array]]
"""For each sample, the real numbers of each output, by name."""
Metric: TypeAlias = Callable[[Outputs, Outputs], float]
"""Scores the second outputs against the float model's. Higher is better."""

RUINED = 1e6
"""The noise of an output that has another shape, or is no number."""
_QUIETEST = 1e-15


def outputs_of(child: Child, model: Model, samples: Sequence[Given], kernels: str) -> Outputs:
    """Raises RunFailure."""
    model = as_stored(model, child.runtime)
    entry_points = entries(model)
    trials = [
        (number, Trial(place, fed_inputs(entry, sample)))
        for number, sample in enumerate(samples)
        for place, entry in enumerate(entry_points)
        if entry.signature in sample
    ]
    results = Runner(child, model, entry_points).run(kernels, [trial for _, trial in trials])
    found: Outputs = [{} for _ in samples]
    for number, trial in trials:
        found[number] |= _named(model, entry_points[trial.entry_id], results[trial])
    return found


def deployed_outputs(child: Child, model: Model, samples: Sequence[Given]) -> Outputs:
    """As `outputs_of`, in a runtime that runs only the main graph, at the sizes in the file."""
    entry, found = entries(model)[0], []
    inputs = [fed_inputs(entry, sample) for sample in samples]
    for shapes, trials in groupby(inputs, lambda arrays: [each.shape for each in arrays]):
        sized = copy_model(model) if entry.is_dynamic else model
        if child.runtime != "onert":
            sized = as_tflite(sized)
        if entry.is_dynamic:
            fix_sizes(sized.main, shapes)
        found += [_named(model, entry, each) for each in deploy(child, sized, [*trials]).results]
    return found


def target_outputs(
    child: Child,
    model: Model,
    samples: Sequence[Given],
    target: Target,
    kernels: str,
    notes: list[str],
) -> tuple[str, Outputs]:
    """Run in the target's own runtime, or else add to `notes` why not. Raises RunFailure.

    No NPU is at hand, but its CPU computes the same.
    """
    host = target.fallback or target
    runtime = host.backend.runtime
    if target.fallback and any(map(host.unsupported, model.nodes())):
        kernels = "plain"
    elif runtime and len(model.entry_graphs) > 1:
        notes.append(f"Not measured in {runtime}, which is run only on a main graph.")
    elif runtime:
        try:
            with destination(runtime) as (device, _):
                return runtime, deployed_outputs(device, model, samples)
        except Unavailable as lack:
            notes.append(f"Not measured in {runtime}: {lack}.")
    return "litert", outputs_of(child, model, samples, kernels)


def fed_inputs(entry: Entry, sample: Given) -> list[Array]:
    def fed(value: Value, array: Array) -> Array:
        coding = quant_params(value) if array.dtype.kind == "f" else None
        return coding.nearest(array).astype(value.dtype.numpy) if coding else array

    return [fed(value, sample[entry.signature][place]) for place, value in entry.inputs.items()]


def _named(model: Model, entry: Entry, arrays: Sequence[Array]) -> dict[str, Array]:
    signatures = [each for each in model.signatures if each.graph is entry.graph]
    known = {value: name for each in signatures[:1] for name, value in each.outputs}
    found: dict[str, Array] = {}
    for (place, value), array in zip(entry.outputs.items(), arrays, strict=True):
        name = known.get(value) or value.name or str(place)
        name = name if entry.signature is None else f"{entry.signature}/{name}"
        real = dequantized(array, value.quantization) if value.is_quantized else None
        found[f"{name}:{place}" if name in found else name] = array if real is None else real
    return found


def noises(expected: Outputs, actual: Outputs) -> dict[str, float]:
    """For each output, the mean squared error over the variance of the expected numbers."""
    return {name: noise_of(each) for name, each in paired_outputs(expected, actual).items()}


def paired_outputs(expected: Outputs, actual: Outputs) -> dict[str, list[tuple[Array, Array]]]:
    pairs: dict[str, list[tuple[Array, Array]]] = {}
    for wanted, got in zip(expected, actual, strict=True):
        # By place, since a pass may give an output the name of the tensor that it replaces.
        for (name, array), other in zip(wanted.items(), got.values(), strict=True):
            pairs.setdefault(name, []).append((array, other))
    return pairs


def noise_of(pairs: Sequence[tuple[Array, Array]]) -> float:
    if any(wanted.size != got.size for wanted, got in pairs):
        return RUINED
    if pairs[0][0].dtype.kind not in "biuf":
        return 0 if all(np.array_equal(*each) for each in pairs) else RUINED
    wanted, got = (
        np.concatenate([each[side].reshape(-1) for each in pairs], dtype=np.float64)
        for side in (0, 1)
    )
    # An output may be masked with an infinity, which has to stay but is no signal.
    is_number = np.abs(wanted) < FILL
    if not np.allclose(got[~is_number], wanted[~is_number], rtol=0.01, equal_nan=True):
        return RUINED
    wanted, got = wanted[is_number], got[is_number]
    if not wanted.size:
        return 0
    noise = float(np.mean(np.square(got - wanted)) / (wanted.var() or np.mean(wanted**2) or 1))
    return noise if noise < RUINED else RUINED


def worst_noise(expected: Outputs, actual: Outputs) -> float:
    return max(noises(expected, actual).values(), default=0)


def decibels(noise: float) -> float:
    return -10 * math.log10(max(noise, _QUIETEST))


def score_of(metric: Metric | None, expected: Outputs, actual: Outputs) -> float:
    """What a budget is held against: the user's metric, or else the worst SNR."""
    if metric is None:
        return decibels(worst_noise(expected, actual))
    named = [dict(zip(a, b.values(), strict=True)) for a, b in zip(expected, actual, strict=True)]
    score = metric(expected, named)
    if not isinstance(score, int | float | np.integer | np.floating):
        raise UsageError(f"the metric has to return a number, not {type(score).__name__}")
    return -math.inf if math.isnan(score) else float(score)
