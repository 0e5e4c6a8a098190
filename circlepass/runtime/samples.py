"""The user's samples, from files or from Python. Only one is in memory at a time."""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from circlepass.errors import OutputError, UsageError
from circlepass.ir import Array, Model
from circlepass.limits import MAX_INPUT_BYTES, MAX_SAMPLES
from circlepass.runtime.given import Given, given_inputs, input_names
from circlepass.runtime.inputs import Inputs, entries
from circlepass.runtime.sample_files import StoredArray, archived_arrays, lone_array, sample_files

_Sample: TypeAlias = Mapping[str, ArrayLike] | Sequence[Any] | Array
InputSource: TypeAlias = (
    str
    | os.PathLike[str]
    | Mapping[str, ArrayLike]
    | Iterable[_Sample]
    | Callable[[], Iterable[_Sample]]
)
Named: TypeAlias = dict[str, Array]
"""One sample, under the user's names."""
Picked: TypeAlias = dict[str | None, list[Inputs]]
"""A few samples for each signature. The signatures that are missing get generated inputs."""

_PICKED, _ALIKE = 16, 4


class Samples:
    """Gives the same samples in every pass. Making it checks them all against the model."""

    def __init__(self, source: InputSource, model: Model, lone_is_finite: bool = True) -> None:
        """Without `lone_is_finite`, a single sample that is not stacked may hold any floats."""
        self._model = model
        self._ranks: dict[str, set[int | None]] = {}
        for entry in entries(model):
            for place, value in entry.inputs.items():
                for name in input_names(model, entry, place):
                    for key in (name, f"in/{name}"):
                        self._ranks.setdefault(key, set()).add(value.rank)
        self._labelled = self._reader(source)
        self.signatures: list[tuple[str | None, ...]] = []
        """For each sample, the signatures that it feeds."""
        for label, sample in self._labelled():
            self.signatures.append(tuple(self._checked(label, sample, lone_is_finite)))
            _check_count(len(self.signatures))
        if not self.signatures:
            raise UsageError("the inputs hold no samples")

    def __len__(self) -> int:
        return len(self.signatures)

    def __iter__(self) -> Iterator[Given]:
        return (given_inputs(sample, self._model) for sample in self.named())

    def named(self) -> Iterator[Named]:
        return (sample for _, sample in self._labelled())

    def spread(self, most: int) -> set[int]:
        """The numbers of up to `most` samples for each signature, from its first to its last."""
        found: set[int] = set()
        for key in {key for keys in self.signatures for key in keys}:
            numbers = [n for n, keys in enumerate(self.signatures) if key in keys]
            found.update(numbers[round(n)] for n in np.linspace(0, len(numbers) - 1, most))
        return found

    def _checked(self, label: str, sample: Named, lone_is_finite: bool) -> Given:
        try:
            given = given_inputs(sample, self._model)
        except UsageError as error:
            raise UsageError(f"{label}: {error}" if label else str(error)) from None
        for entry in entries(self._model) if label or lone_is_finite else ():
            for place, array in given.get(entry.signature, {}).items():
                if array.dtype.kind in "fc" and not np.isfinite(array).all():
                    name = entry.inputs[place].name or place
                    raise UsageError(f"input {name!r} of {label or 'the sample'} is not finite")
        return given

    def _reader(self, source: InputSource) -> Callable[[], Iterable[tuple[str, Named]]]:
        """Each sample comes with the words for it in a message. A lone one has none."""
        if isinstance(source, str | os.PathLike):
            path = Path(source)
            return lambda: self._folder(path) if os.path.isdir(path) else self._file(path, "")
        if isinstance(source, Mapping | np.ndarray):
            arrays = self._by_name(source, "the inputs")
            return lambda: self._unstacked(arrays, "")
        items = source() if callable(source) and not isinstance(source, Iterable) else source
        if not isinstance(items, Iterable) or isinstance(items, bytes | Mapping):
            raise UsageError(
                "the inputs have to be a path, a mapping, an iterable of samples or a function "
                f"that gives one, not {type(items).__name__}"
            )

        def labelled() -> Iterator[tuple[str, Named]]:
            for number, item in enumerate(items):
                yield f"sample {number}", self._by_name(item, f"sample {number}")

        # Anything but a list may end after one pass, or shuffle, or draw anew.
        return labelled if isinstance(items, list | tuple) else _Spool(labelled()).read

    def _by_name(self, item: object, label: str) -> Named:
        """Takes the forms that a `representative_dataset` may yield."""
        match item:
            case (str(key), Mapping() as named):
                item = {f"{key}/{name}": each for name, each in named.items()}
            case list() | tuple():
                item = self._by_place(item, label)
            case _ if hasattr(item, "__array__"):
                item = self._by_place([item], label)
        if not isinstance(item, Mapping) or not all(isinstance(name, str) for name in item):
            raise UsageError(f"{label} is no mapping from names to arrays, and no list of arrays")
        try:
            return {name: np.asarray(each) for name, each in item.items()}
        except (ValueError, TypeError, RuntimeError) as error:
            raise UsageError(f"a value in {label} is no array: {error}") from None

    def _by_place(self, arrays: Sequence[Any], label: str) -> dict[str, Any]:
        names = [value.name for value in self._model.main.inputs]
        if len(arrays) != len(names):
            raise UsageError(
                f"the model takes an array for each of {names}, and {label} has {len(arrays)}"
            )
        is_clear = all(names) and len(set(names)) == len(names)
        return {str(names[n]) if is_clear else f"arr_{n}": each for n, each in enumerate(arrays)}

    def _folder(self, folder: Path) -> Iterator[tuple[str, Named]]:
        files = sample_files(folder)
        if len(self._model.main.inputs) > 1 and all(
            each.suffix == ".npy" and each.stem in self._ranks for each in files
        ):
            yield from self._unstacked({e.stem: lone_array(e) for e in files}, str(folder))
            return
        for file in files:
            yield from self._file(file, str(file))

    def _file(self, path: Path, label: str) -> Iterator[tuple[str, Named]]:
        if path.suffix.lower() == ".npy":
            return self._unstacked(self._by_place([lone_array(path)], str(path)), label)
        return self._unstacked(archived_arrays(path), label)

    def _unstacked(
        self, arrays: Mapping[str, Array | StoredArray], label: str
    ) -> Iterator[tuple[str, Named]]:
        """Arrays are a stack of samples if one of them has an axis more than its input."""
        # Other arrays, such as labels, are never read. Their names serve in messages.
        others: Named = {name: np.zeros(0) for name in arrays if name not in self._ranks}
        fed = {name: each for name, each in arrays.items() if name in self._ranks}
        ranks = [(len(each.shape), self._ranks[name]) for name, each in fed.items()]
        if not any(rank - 1 in known and not known & {rank, None} for rank, known in ranks):
            whole = {n: e.whole() if isinstance(e, StoredArray) else e for n, e in fed.items()}
            yield label, whole | others
            return
        counts = {name: each.shape[0] if each.shape else None for name, each in fed.items()}
        if len(set(counts.values())) > 1:
            sizes = ", ".join(f"{name!r} has {count or 'none'}" for name, count in counts.items())
            raise UsageError(f"the inputs do not all have the same number of samples: {sizes}")
        for number, rows in enumerate(zip(*fed.values(), strict=True)):
            sample = dict(zip(fed, map(np.asarray, rows), strict=True))
            yield f"sample {number}" + f" of {label}" * bool(label), sample | others


class _Spool:
    """Keeps samples in a temporary file that has no name."""

    def __init__(self, samples: Iterable[tuple[str, Named]]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as this does)
        weakref.finalize(self, self._file.close)
        self._starts: list[int] = []
        for sample in samples:
            self._starts.append(self._file.tell())
            _check_count(len(self._starts))
            try:
                pickle.dump(sample, self._file, pickle.HIGHEST_PROTOCOL)
                self._file.flush()
            except OSError as error:
                raise OutputError(
                    f"cannot keep the samples in a temporary file: {error.strerror}"
                ) from None

    def read(self) -> Iterator[tuple[str, Named]]:
        for start in self._starts:
            self._file.seek(start)
            yield pickle.load(self._file)


def _check_count(count: int) -> None:
    if count > MAX_SAMPLES:
        raise UsageError(f"there are more than {MAX_SAMPLES:,} samples: give a part of them")


def picked_samples(source: InputSource | None, model: Model) -> Picked:
    """Those on which a check runs. It keeps their outputs, so it takes only a few."""
    if source is None:
        return {}
    samples, picked, size = Samples(source, model, lone_is_finite=False), Picked(), 0
    numbers = samples.spread(_PICKED)
    for number, given in enumerate(samples):
        for signature, inputs in given.items() if number in numbers else ():
            size += sum(each.nbytes for each in inputs.values())
            if size <= MAX_INPUT_BYTES or signature not in picked:
                picked.setdefault(signature, []).append(inputs)
    return picked


def like_first(trials: Sequence[list[Array]]) -> list[list[Array]]:
    """A few of the trials that have the shapes of the first, for a check that cannot resize."""
    shapes = [each.shape for each in trials[0]]
    return [trial for trial in trials if [each.shape for each in trial] == shapes][:_ALIKE]
