"""Measures what quantizing cost and gained, whichever quantizer made the file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from circlepass.analysis.liveness import peak_bytes
from circlepass.errors import ModelError, UsageError
from circlepass.formats import ModelSource, load_any, pack, source_size
from circlepass.ir import Array, Model
from circlepass.ir.constants import is_unpacked
from circlepass.ir.copying import copy_model
from circlepass.ops import VIEWS
from circlepass.pipeline import Job, target_of
from circlepass.quantizer.layer_errors import layer_errors, precision_of
from circlepass.quantizer.layers import FILL
from circlepass.quantizer.measuring import (
    Outputs,
    decibels,
    fed_inputs,
    noise_of,
    outputs_of,
    paired_outputs,
    target_outputs,
)
from circlepass.quantizer.pairing import called_like
from circlepass.quantizer.precisions import runs_well, slowdown
from circlepass.report.comparison import Comparison, Figures, OutputFidelity
from circlepass.report.placement import Placement
from circlepass.runtime.child import Child, OutOfTime, RunFailure
from circlepass.runtime.destination import fix_sizes
from circlepass.runtime.footprint import measure
from circlepass.runtime.given import Given
from circlepass.runtime.inputs import entries
from circlepass.runtime.samples import InputSource, Samples
from circlepass.targets.target import Target
from circlepass.verify.metrics.comparable import as_stored
from circlepass.wording import counted

_BATCH, _KEPT_BYTES = 32, 256 << 20
"""Samples run in batches, until the float model's outputs fill so much memory."""
_ROUNDS, _ROUND_SECONDS = 7, 0.005


@dataclass(frozen=True)
class Measured:
    """Both models' outputs on the same samples."""

    expected: Outputs
    actual: Outputs
    runtime: str
    samples: Sequence[Given]
    """Some of those samples, for timing and for the layers."""


@np.errstate(all="ignore")
def compare_job(
    first: ModelSource | Model, second: ModelSource | Model, inputs: InputSource, job: Job
) -> Comparison:
    job.progress("Reading")
    reference, stored = load_any(first), load_any(second)
    if not isinstance(reference, Model) or not isinstance(stored, Model):
        raise UsageError("samples are for one model, so a bundle cannot be compared")
    if any(value.is_quantized for graph in reference.entry_graphs for value in graph.inputs):
        raise UsageError("the first model has quantized inputs: give the float model first")
    target, other = target_of(job, stored), called_like(reference, stored)
    samples, notes = Samples(inputs, reference), list[str]()
    with Child() as child:
        measured = _measured(child, reference, other, samples, target, notes, job.progress)
        sizes = [source_size(each) or pack(each).size for each in (reference, stored)]
        result = comparison(child, (reference, other), sizes, measured, target, job.progress)
    obstacles = Placement(_sized(other, None), target).obstacles([])
    return replace(
        result,
        footprint=measure([reference, stored], target, job.progress) if job.target else None,
        warnings=result.warnings + obstacles,
        notes=[*dict.fromkeys(notes), *result.notes],
    )


def comparison(
    child: Child,
    models: tuple[Model, Model],
    sizes: Sequence[int],
    measured: Measured,
    target: Target,
    progress: Callable[[str], None],
    prepared: Model | None = None,
) -> Comparison:
    """The layers are held against `prepared`, if that is the float model that was quantized."""
    notes = []
    sample = next((each for each in measured.samples if None in each), None)
    times: Sequence[float | None] = None, None
    progress("Timing both models")
    try:
        times = _milliseconds(child, models, sample) if sample else times
    except RunFailure as failure:
        notes.append(f"The models could not be timed: {failure}")
    if len(models[0].entry_graphs) > 1:
        notes.append("Time and memory are those of the main graph.")
    progress("Following the error through the layers")
    try:
        layers = layer_errors(child, prepared or models[0], models[1], measured.samples)
    except RunFailure:
        layers = []
    if not layers:
        notes.append("No layers are listed, since the interpreter could not show their results.")
    before, after = (
        Figures(size, time, peak_bytes(_sized(model, sample).main))
        for model, size, time in zip(models, sizes, times, strict=True)
    )
    pairs = paired_outputs(measured.expected, measured.actual)
    outputs = [_output_error(name, each) for name, each in pairs.items()]
    count, warnings = len(measured.expected), [*_ruinous_forms(models[1], target)]
    return Comparison(
        target.name, measured.runtime, count, before, after, outputs, layers, warnings, notes
    )


def _measured(
    child: Child,
    reference: Model,
    other: Model,
    samples: Samples,
    target: Target,
    notes: list[str],
    progress: Callable[[str], None],
) -> Measured:
    expected, actual, runtimes, size = Outputs(), Outputs(), dict[str, None](), 0
    kept: list[Given] = []
    stream = iter(samples)
    while size < _KEPT_BYTES and (batch := list(islice(stream, _BATCH))):
        progress(f"Running both models: {len(expected):,} of {len(samples):,} samples")
        fed = {key for each in kept for key in each}
        kept += [each for each in batch if not fed.issuperset(each)]
        wanted, (runtime, got) = _on_cpu(child, reference, batch, "float"), ("litert", None)
        if not notes:  # Else the target's runtime has failed on an earlier batch.
            try:
                runtime, got = target_outputs(child, other, batch, target, "xnnpack", notes)
            except RunFailure as failure:
                notes.append(f"Measured in litert, since {target.name} fails on it: {failure}")
        expected += wanted
        actual += got or _on_cpu(child, other, batch, "second")
        runtimes[runtime] = None
        size += sum(array.nbytes for each in wanted for array in each.values())
    if len(expected) < len(samples):
        notes.append(f"The outputs are large, so only {len(expected):,} samples were used.")
    fed = {key for each in kept for key in each}
    for entry in entries(reference):
        if entry.signature not in fed:
            which = (
                "the main graph" if entry.signature is None else f"signature {entry.signature!r}"
            )
            notes.append(f"No sample feeds {which}, so it was not compared.")
    return Measured(expected, actual, " and ".join(runtimes), kept)


def _on_cpu(child: Child, model: Model, samples: Sequence[Given], which: str) -> Outputs:
    for kernels in ("xnnpack", "plain"):
        try:
            return outputs_of(child, model, samples, kernels)
        except RunFailure as failure:
            cause = failure
            if isinstance(failure, OutOfTime):
                break
    raise ModelError(f"the {which} model does not run on these samples: {cause}")


def _output_error(name: str, pairs: Sequence[tuple[Array, Array]]) -> OutputFidelity:
    snr = decibels(noise_of(pairs))
    if pairs[0][0].dtype.kind not in "biuf" or any(a.size != b.size for a, b in pairs):
        return OutputFidelity(name, snr, None, None)
    pairs = [(a, b.reshape(a.shape)) for a, b in pairs if a.size]
    agreeing = [each for each in (_agreement(*pair) for pair in pairs) if each is not None]
    return OutputFidelity(
        name,
        snr,
        float(np.mean([_cosine(*each) for each in pairs])) if pairs else None,
        float(np.concatenate(agreeing).mean()) if agreeing else None,
    )


def _cosine(wanted: Array, got: Array) -> float:
    is_number = np.abs(wanted) < FILL
    a, b = (np.asarray(each[is_number], np.float64) for each in (wanted, got))
    if not np.isfinite(b).all():
        return 0
    lengths = np.linalg.norm(a) * np.linalg.norm(b)
    return float(np.clip(a @ b / lengths, -1, 1)) if lengths else float(np.array_equal(a, b))


def _agreement(wanted: Array, got: Array) -> Array | None:
    """For each row, whether both pick the same class. Integers count as classes already."""
    if wanted.dtype.kind != "f":
        return np.asarray(wanted == got).reshape(-1)
    if wanted.ndim == 0 or wanted.shape[-1] == 1:
        return None
    return np.asarray(wanted.argmax(-1) == got.argmax(-1)).reshape(-1)


def _milliseconds(child: Child, models: Sequence[Model], sample: Given) -> list[float]:
    """The models take turns on one thread. CPU time is less disturbed by a busy machine."""
    models = [as_stored(each, child.runtime) for each in models]
    found = child.request(
        "measure",
        [child.program(each) for each in models],
        inputs=[dict(enumerate(fed_inputs(entries(each)[0], sample))) for each in models],
        threads=1,
        seconds=0,
        rounds=_ROUNDS,
        round_seconds=_ROUND_SECONDS,
    )
    return [1000 * float(np.median(each["cpu"])) for each in found]


def _sized(model: Model, sample: Given | None) -> Model:
    """Return a copy with every shape worked out, for the sizes of `sample` if there is one."""
    model = copy_model(model)
    given = [each.shape for each in sample[None].values()] if sample else None
    if not model.frozen:
        fix_sizes(model.main, given or [each.dims for each in model.main.inputs])
    return model


def _ruinous_forms(model: Model, target: Target) -> Iterator[str]:
    slow = Counter(
        (node.kind, precision_of(node), factor)
        for node in model.nodes()
        if node.outputs and node.op not in VIEWS and not is_unpacked(node.output)
        if (factor := slowdown(target, node)) and not runs_well(target, node)
        if not target.unsupported(node)
    )
    for (kind, precision, factor), count in slow.most_common():
        yield (
            f"{kind} in {precision} takes about {factor:g} times the usual time on "
            f"{target.name} ({counted(count, 'operator')})."
        )
