"""Verifies a change of the interface's types, by converting as the app will have to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, islice

import numpy as np

from circlepass.errors import MismatchError
from circlepass.ir import Array, Model, Value
from circlepass.ir.copying import copy_model
from circlepass.ops.quantization import quant_params
from circlepass.runtime.child import Child, RunFailure
from circlepass.runtime.inputs import Entry, entries, generated
from circlepass.runtime.samples import Picked
from circlepass.runtime.trials import Runner, Trial
from circlepass.verify.metrics.closeness import TOLERANCE
from circlepass.verify.metrics.comparable import as_stored
from circlepass.verify.model.interfaces import compare_interfaces
from circlepass.verify.verdict import Verification

_TRIALS, _GIVEN_TRIALS = 4, 2
_ON_THE_GRID = 0.01
"""In steps. Float32 holds a quantized value more exactly than this."""


def converted(array: Array, old: Value, new: Value) -> Array:
    """The elements of `new` that are nearest to the numbers that `array` stands for in `old`."""
    if old.dtype is new.dtype:
        return array
    source, result = quant_params(old), quant_params(new)
    numbers = source.numbers(array) if source else array
    return np.asarray(result.nearest(numbers) if result else numbers).astype(new.dtype.numpy)


def converted_samples(given: Picked, before: Model, after: Model) -> Picked:
    return {
        new.signature: [
            {key: converted(each[key], old.inputs[key], v) for key, v in new.inputs.items()}
            for each in given[new.signature]
        ]
        for old, new in zip(entries(before), entries(after), strict=True)
        if new.signature in given
    }


def check_conversion(
    result: Verification, child: Child, before: Model, after: Model, given: Picked, rounds: bool
) -> None:
    """Add to `result` that both give the same numbers for all that `after` can be given.

    `given` is for `after`. An output may be rounded to its new type only if the change `rounds`.
    Raises MismatchError.
    """
    _check_rest_of_interface(before, after)
    ran, whole, trials, why = [], True, 0, ""
    try:
        models = [as_stored(each, child.runtime) for each in (before, after)]
        old, new = (Runner(child, each, entries(each)) for each in models)
    except RunFailure as failure:
        why = str(failure)
    for kernels in () if why else child.kernels:
        try:
            pairs = enumerate(zip(old.entry_points, new.entry_points, strict=True))
            draws = [_draws(number, *pair, given) for number, pair in pairs]
            expected, errors = old.search(kernels, draws, _TRIALS)
        except RunFailure as failure:
            why = str(failure)
            continue
        if missed := errors.keys() - {trial.entry_id for trial in expected}:
            whole, why = False, errors[min(missed)]
        sides = [*zip(old.entry_points, new.entry_points, strict=True)]
        fed = [Trial(t.entry_id, _all(t.inputs, *sides[t.entry_id])) for t in expected]
        try:
            actual = new.run(kernels, fed)
        except RunFailure as failure:
            raise MismatchError(f"the model runs only with its old interface: {failure}") from None
        for trial, olds in zip(fed, expected.values(), strict=True):
            values = (each.entry_points[trial.entry_id].outputs.values() for each in (old, new))
            for wanted, got, was, now in zip(olds, actual[trial], *values, strict=True):
                _check_output(wanted, got, was, now, rounds)
        ran.append(kernels)
        trials += len(fed)
    result.add_check(child.runtime, ran, trials, is_whole=bool(ran) and whole)
    result.notes.append(
        "The new interface gives what the old one gave, once converted."
        if ran and whole
        else f"The new interface is not verified, since the model does not run: {why}"
    )
    if rounds or not ran:
        result.note_movement(None)


def _check_rest_of_interface(before: Model, after: Model) -> None:
    """Everything but the types has to be as it was, and only real numbers may change theirs."""
    restored = copy_model(after)
    for ours, theirs in zip(before.entry_graphs, restored.entry_graphs, strict=False):
        pairs = zip(ours.inputs + ours.outputs, theirs.inputs + theirs.outputs, strict=False)
        for old, new in pairs:
            is_real = old.dtype.is_float or old.is_quantized
            if is_real and old.dtype is not new.dtype and quant_params(new):
                new.dtype, new.quantization = old.dtype, old.quantization
    for loss in compare_interfaces(before, restored).losses:
        raise MismatchError(f"the interface became narrower: {loss}")


def _draws(number: int, old: Entry, new: Entry, given: Picked) -> Iterator[Trial]:
    """Trials for the old interface that the new one can hold exactly."""
    for each in chain(islice(given.get(new.signature, ()), _GIVEN_TRIALS), generated(new)):
        yield Trial(number, _all([each[key] for key in new.inputs], new, old))


def _all(arrays: Sequence[Array], old: Entry, new: Entry) -> list[Array]:
    return [*map(converted, arrays, old.inputs.values(), new.inputs.values())]


def _check_output(wanted: Array, got: Array, old: Value, new: Value, rounds: bool) -> None:
    source, params = quant_params(old), quant_params(new)
    if wanted.shape != got.shape:
        is_same = False
    elif params and old.dtype is not new.dtype:
        numbers = source.numbers(wanted) if source else wanted
        numbers = np.clip(numbers, *params.range) if rounds else numbers
        steps = np.abs(params.numbers(got) - numbers)[~np.isnan(numbers)] / params.scale
        # Integer kernels round twice, and so may take the further of the two neighbours.
        is_same = bool((steps <= (1 if rounds else _ON_THE_GRID)).all())
    elif wanted.dtype.kind == "f":
        size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        is_same = np.allclose(got, wanted, rtol=0, atol=TOLERANCE * size, equal_nan=True)
    else:
        is_same = np.array_equal(wanted, got)
    if not is_same:
        raise MismatchError(f"with the new interface, output {new.name!r} stands for other numbers")
