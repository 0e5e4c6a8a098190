"""Runs a model where it will be shipped, and compares the result with LiteRT's CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice

from circlepass.errors import MismatchError, UsageError
from circlepass.ir import Array, Model, Shape, Value
from circlepass.ir.copying import as_tflite, copy_model, model_of
from circlepass.runtime.child import Child, OutOfTime, RunFailure
from circlepass.runtime.destination import Unavailable, deploy, destination, fix_sizes
from circlepass.runtime.inputs import Entry, entries, generated
from circlepass.runtime.samples import Picked, like_first
from circlepass.runtime.trials import Runner, Trial
from circlepass.verify.blame import RewriteRecord, WrongRewrite, traced
from circlepass.verify.device.culprit import Bench
from circlepass.verify.device.integer_kernels import shipped_distances
from circlepass.verify.metrics.comparable import as_stored
from circlepass.verify.model.detectors import before_detection, is_detector
from circlepass.verify.quantized.float_reference import integer_values
from circlepass.verify.verdict import Verification
from circlepass.wording import counted

_TRIALS = 2


class _Refused(RunFailure):
    """The destination itself failed, and not the CPU that it is compared with."""


class _NotDelegated(_Refused):
    pass


@dataclass(frozen=True)
class Origin:
    """The rewrites that produced a model."""

    steps: Sequence[RewriteRecord]
    replay: Callable[[int], Model]
    """This returns the model after the given number of steps."""


@contextmanager
def judging_child(original: Model, reference: str, shipped_to: str | None) -> Iterator[Child]:
    """Yield the runtime for both models: `reference`, unless only tflite-micro runs the file."""
    with Child(reference) as child, Child("micro") as micro:
        is_alone = shipped_to == "micro" and not _runs(child, original) and _runs(micro, original)
        yield micro if is_alone else child


def _runs(child: Child, model: Model) -> bool:
    try:
        model = as_stored(model, child.runtime)
        entry = entries(model)[0]
        trials = (Trial(0, [*inputs.values()]) for inputs in generated(entry))
        Runner(child, model, [entry]).search(child.kernels[0], [trials], 1)
    except RunFailure:
        return False
    return True


def check_shipped(
    result: Verification,
    cpu: Child,
    model: Model,
    runtime: str,
    given: Picked,
    progress: Callable[[str], None],
    is_asked_for: bool = True,
    origin: Origin | None = None,
) -> None:
    """Add to `result` what `runtime` makes of `model`.

    Raises MismatchError if a step of its `origin` made it wrong there. A fault that the input came
    with is that error only if the runtime `is_asked_for`, and else a warning.
    """
    if cpu.runtime == runtime == "micro":
        result.notes.append("LiteRT refuses this file, so it was run in tflite-micro alone.")
        result.runtime = runtime
        return
    progress(f"Running in {runtime}")
    result.fails_in = result.wrong_in = None
    try:
        with destination(runtime) as (child, device):
            bench = Bench(cpu, child, model.format)
            where = f"{runtime} ({device})" if device else runtime
            try:
                result.notes += _findings(bench, model, given, where)
            except (MismatchError, RunFailure) as symptom:
                if origin is not None and not isinstance(symptom, OutOfTime | _NotDelegated):
                    _trace(symptom, origin, partial(_is_wrong, bench, given), runtime)
                raise
    except Unavailable as lack:
        if is_asked_for:
            raise UsageError(str(lack)) from None
        result.notes.append(f"Not run in {runtime}: {lack}.")
    except RunFailure as failure:
        result.warnings.append(f"It could not be checked in {runtime}: {failure}")
        result.fails_in = runtime if isinstance(failure, _Refused) else None
        if is_asked_for:
            result.status = "partly_verified" if result.method else "not_verified"
    except MismatchError as error:
        if is_asked_for or isinstance(error, WrongRewrite):
            raise
        result.warnings.append(f"The original is wrong there too: {error}.")
        result.wrong_in = runtime
    else:
        result.runtime = runtime


def _trace(
    symptom: Exception, origin: Origin, is_wrong: Callable[[Model], bool], runtime: str
) -> None:
    """Raise the error that names a step, if the model was right before the steps."""
    if origin.steps and not is_wrong(origin.replay(0)):
        if isinstance(symptom, RunFailure):
            symptom = MismatchError(f"only the original runs in {runtime}: {symptom}")
        error = traced(symptom, origin.steps, lambda step: is_wrong(origin.replay(step.number)))
        raise error from None


def _is_wrong(bench: Bench, given: Picked, model: Model) -> bool:
    try:
        _findings(bench, model, given, "")
    except _NotDelegated:
        return False
    except (MismatchError, RunFailure):
        return True
    return False


def _findings(bench: Bench, model: Model, given: Picked, where: str) -> list[str]:
    """A sentence for each signature that the runtime can call."""
    called = entries(model) if bench.destination.runtime.startswith("gpu") else entries(model)[:1]
    labels = ["" if e.signature is None else f", signature {e.signature!r}" for e in called]
    return [
        f"In {where}{label}: {_checked(bench, model, entry, given)}."
        for label, entry in zip(labels, called, strict=True)
    ]


def _checked(bench: Bench, model: Model, entry: Entry, given: Picked) -> str:
    shipped = model if entry.signature is None else model_of(entry.graph, model.format)
    trials = shipped_trials(entry, given)
    inputs = entry.graph.inputs
    if any(array.shape != _stored_shape(v) for v, array in zip(inputs, trials[0], strict=True)):
        shipped = _at_sizes(shipped, (array.shape for array in trials[0]))
    if bench.destination.runtime != "onert":
        shipped = as_tflite(shipped)
    try:
        run = deploy(bench.destination, shipped, trials)
    except OutOfTime:
        raise
    except RunFailure as failure:
        raise _Refused(str(failure)) from None
    if run.left_to_cpu is None:
        raise _NotDelegated("the GPU takes none of its operators")
    if bench.destination.runtime == "micro" and is_detector(shipped):
        head = before_detection(shipped)
        return f"it runs; before the detections, {_checked(bench, head, entries(head)[0], given)}"
    error, note = 0.0, None
    judged = set(shipped.main.outputs)
    is_micro = bench.destination.runtime == "micro"
    quantized = judged & integer_values(shipped.main) if is_micro else set()
    if quantized and (distances := shipped_distances(bench, shipped, trials[0])):
        judged -= quantized
        before, after = distances
        note = f"{after:.2g} away from the float reference, and the CPU {before:.2g}"
        if not judged:
            return f"the outputs are {note}"
    places = [n for n, value in enumerate(shipped.main.outputs) if value in judged]
    for arrays, expected, found in zip(
        trials, bench.expected(shipped, trials), run.results, strict=True
    ):
        values = [shipped.main.outputs[n] for n in places]
        distance = bench.distance(
            values, *([each[n] for n in places] for each in (expected, found))
        )
        error = max(error, distance.absolute)
        if distance.relative > 1 and (fault := bench.first_fault(shipped.main, arrays)):
            raise MismatchError(
                f"in {bench.destination.runtime} the outputs differ by {distance.absolute:.2g} "
                f"from those of the CPU: {fault}"
            )
    if note:
        return f"the integer outputs are {note}; the others are within {error:.2g} of the CPU's"
    left = f"; the CPU keeps {counted(run.left_to_cpu, 'operator')}" if run.left_to_cpu else ""
    return f"the outputs are within {error:.2g} of the CPU's{left}"


def _stored_shape(value: Value) -> Shape:
    """These runtimes cannot resize, and take a dynamic dimension for the size stored beside it."""
    stored = value.carried.get("stored_shape")
    return tuple(stored.get("shape", ())) if stored else tuple(map(abs, value.dims))


def shipped_trials(entry: Entry, given: Picked) -> list[list[Array]]:
    if entry.signature in given:
        keys = {value: key for key, value in entry.inputs.items()}
        order = [keys[value] for value in entry.graph.inputs]
        return like_first([[each[key] for key in order] for each in given[entry.signature]])
    fixed = entries(_at_sizes(model_of(entry.graph), map(_stored_shape, entry.graph.inputs)))[0]
    return [list(each.values()) for each in islice(generated(fixed), _TRIALS)]


def _at_sizes(model: Model, shapes: Iterable[Shape]) -> Model:
    model = copy_model(model)
    fix_sizes(model.main, shapes)
    return model
