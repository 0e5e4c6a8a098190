"""Checks that strips and a memory plan change no bit of what a model computes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from circlepass.errors import MismatchError
from circlepass.ir import Array, Model, Value
from circlepass.ir.copying import as_tflite, copy_model
from circlepass.runtime.child import Child, RunFailure
from circlepass.runtime.destination import Unavailable, deploy, destination
from circlepass.runtime.inputs import entries
from circlepass.runtime.samples import Picked
from circlepass.runtime.trials import Runner, Trial
from circlepass.verify.device.shipping import shipped_trials
from circlepass.verify.verdict import Verification


def check_fit(
    result: Verification,
    cpu: Child,
    models: tuple[Model, Model],
    joined: Sequence[tuple[Value, Value]],
    given: Picked,
) -> None:
    """Add to `result` that the second of `models` gives the bits of the first.

    `joined` pairs the tensors that strips are joined into. They are compared too, since a
    classifier's last layers can hide a wrong row. Raises MismatchError.
    """
    trials = shipped_trials(entries(models[0])[0], given)
    what = "the strips and the memory plan" if joined else "the memory plan"
    with _judge(cpu) as child:
        try:
            wanted = _outputs(child, _showing(models[0], [old for old, _ in joined]), trials)
        except RunFailure as failure:
            result.notes.append(f"Not run with {what}, since the model does not run: {failure}")
            result.add_check(child.runtime, [], 0, is_whole=False)
            return
        checked = [models[1]] + [_showing(models[1], [new for _, new in joined])] * bool(joined)
        for model in checked:
            try:
                found = _outputs(child, model, trials)
            except RunFailure as failure:
                raise MismatchError(f"the model no longer runs with {what}: {failure}") from None
            for olds, news in zip(wanted, found, strict=True):
                for value, old, new in zip(model.main.outputs, olds, news, strict=False):
                    if not np.array_equal(old, new, equal_nan=old.dtype.kind == "f"):
                        raise MismatchError(f"with {what}, {value.name!r} is not what it was")
    if child.runtime == "micro":
        result.notes.append(f"In micro, {what} change{'s' * (not joined)} no bit of the outputs.")
    else:
        result.notes.append("The memory plan is proved, and was not run: that needs [micro].")
    result.add_check(child.runtime, result.kernels or child.kernels[-1:], len(trials))


@contextmanager
def _judge(cpu: Child) -> Iterator[Child]:
    """LiteRT ignores the plan, but can stand in for the strips."""
    if cpu.runtime == "micro":
        yield cpu
        return
    try:
        with destination("micro") as (child, _):
            yield child
    except Unavailable:
        yield cpu


def _showing(model: Model, values: list[Value]) -> Model:
    """A copy without a plan, that has `values` as further outputs."""
    copy = copy_model(model)
    copies = dict(zip(model.main.values, copy.main.values, strict=True))
    more = [copies[each] for each in values if not each.is_output]
    copy.main.set_interface(copy.main.inputs, [*copy.main.outputs, *more])
    copy.signatures = []
    return copy


def _outputs(child: Child, model: Model, trials: list[list[Array]]) -> list[list[Array]]:
    model = as_tflite(model)
    if child.runtime == "micro":
        return deploy(child, model, trials).results
    model = replace(model, signatures=[])
    runner = Runner(child, model, entries(model))
    return [*runner.run(child.kernels[-1], [Trial(0, each) for each in trials]).values()]
