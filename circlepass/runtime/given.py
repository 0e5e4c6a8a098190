"""Fits one of the user's samples to the inputs of a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from circlepass.errors import UsageError
from circlepass.ir import DYNAMIC, Array, DType, Model, Value
from circlepass.runtime.inputs import Entry, Inputs, entries

Given: TypeAlias = dict[str | None, Inputs]
"""One sample, for each signature that it feeds."""


def given_inputs(arrays: Mapping[str, ArrayLike], model: Model) -> Given:
    arrays = {name.removeprefix("in/"): array for name, array in arrays.items()}
    given, lacking = {}, []
    for entry in entries(model):
        keys = {
            place: next((name for name in input_names(model, entry, place) if name in arrays), None)
            for place in entry.inputs
        }
        missing = [entry.inputs[place].name for place, key in keys.items() if key is None]
        if missing:
            lacking += missing
            continue
        try:
            inputs = {
                place: _fitted(np.asarray(arrays[str(key)]), entry.inputs[place], str(key))
                for place, key in keys.items()
            }
            # One empty input beside others is a real case: a cache before its first step.
            if entry.is_dynamic and not any(array.size for array in inputs.values()):
                names = ", ".join(map(repr, keys.values()))
                raise UsageError(f"the inputs are empty ({names}): give sizes of 1 or more")
            given[entry.signature] = inputs
        except UsageError:
            if not given:  # Another signature may take the same names at other sizes.
                raise
    if not given:
        raise UsageError(
            f"the inputs lack {lacking[0]!r}; they hold {', '.join(map(repr, arrays))}"
        )
    return given


def input_names(model: Model, entry: Entry, place: int | str) -> list[str]:
    """The names under which a user may know an input."""
    value = entry.inputs[place]
    pairs = [(s.key, name) for s in model.signatures for name, each in s.inputs if each is value]
    names = [value.name, *(f"{key}/{name}" for key, name in pairs), *(name for _, name in pairs)]
    return [name for name in names if name] + [f"arr_{place}"]


def _fitted(array: Array, value: Value, name: str) -> Array:
    shape = array.shape if value.shape is None else value.shape
    if len(shape) != array.ndim or any(
        size not in (DYNAMIC, given) for size, given in zip(shape, array.shape, strict=True)
    ):
        is_batch = len(shape) == array.ndim and shape[0] == 1 and shape[1:] == array.shape[1:]
        hint = (
            f": stack samples along a new first axis, as {[len(array), *shape]}" if is_batch else ""
        )
        raise UsageError(
            f"input {name!r} has the shape {list(array.shape)}, not {list(shape)}{hint}"
        )
    dtype = value.dtype.numpy
    if value.dtype is DType.STRING and array.dtype.kind in "SU":
        return array
    if dtype is not None and array.dtype.kind in "biufc":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if dtype.kind == "f" or np.array_equal(converted, array):
            return converted
    raise UsageError(
        f"input {name!r} is {array.dtype}, which does not fit {value.dtype.name.lower()}"
    )
