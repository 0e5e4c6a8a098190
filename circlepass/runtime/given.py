"""Inputs that the user supplies, as an .npz file or a mapping."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from circlepass.errors import UsageError
from circlepass.ir import DYNAMIC, Array, DType, Model, Value
from circlepass.limits import MAX_INPUT_BYTES
from circlepass.runtime.inputs import Entry, Inputs, entries

InputSource: TypeAlias = str | os.PathLike[str] | Mapping[str, ArrayLike]

Given: TypeAlias = dict[str | None, Inputs]
"""By signature. The entries that are missing get generated inputs."""

_ENCRYPTED = 0x01


def given_inputs(source: InputSource | None, model: Model) -> Given:
    if source is None:
        return {}
    arrays = source if isinstance(source, Mapping) else _read(source)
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


def _read(path: str | os.PathLike[str]) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        if any(member.flag_bits & _ENCRYPTED for member in members):
            raise UsageError(f"{path} is encrypted: save the arrays with numpy.savez")
        if (size := sum(member.file_size for member in members)) > MAX_INPUT_BYTES:
            raise UsageError(f"{path} unpacks to {size:,} bytes; the limit is {MAX_INPUT_BYTES:,}")
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except UsageError:
        raise
    except Exception as error:  # Each decompressor and NumPy's parser fail in ways of their own.
        if isinstance(error, OSError) and error.strerror:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None
        raise UsageError(f"{path} is not an .npz file of plain arrays: {error}") from None


def _fitted(array: Array, value: Value, name: str) -> Array:
    shape = array.shape if value.shape is None else value.shape
    if len(shape) != array.ndim or any(
        size not in (DYNAMIC, given) for size, given in zip(shape, array.shape, strict=True)
    ):
        raise UsageError(f"input {name!r} has the shape {list(array.shape)}, not {list(shape)}")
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
