"""The inner tensors of both models in one trial, which hint at what corresponds to what."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from circlepass.ir import Array, Value
from circlepass.runtime.sampling import sample
from circlepass.verify.metrics.closeness import Gap, gap_between, has_numbers, typical_size
from circlepass.verify.regions.identity import scheme

SAMPLED_ELEMENTS = 1024
_SKETCH = 32
_NEAR = 0.1
"""Rounding may have been magnified this far. The regions decide what is really equal."""


@dataclass
class Observation:
    """A sample of each tensor that could be seen. Nothing is seen inside a called graph."""

    samples: Mapping[Value, Array] = field(default_factory=dict)

    def gap(self, old: Value, new: Value) -> Gap | None:
        a, b = self.samples.get(old), self.samples.get(new)
        if a is None or b is None:
            return None
        return gap_between(a, b, typical_size(a), is_quantized=scheme(old) is not None)

    def shows_equal(self, old: Value, new: Value) -> bool:
        """Whether the trial reached them, and they agreed."""
        gap = self.gap(old, new)
        return gap is not None and not gap.share and self._is_reached(old)

    def _is_reached(self, value: Value) -> bool:
        array = self.samples[value]
        is_stuck = array.dtype.kind == "f" and array.size > 1 and (array == array.flat[0]).all()
        return has_numbers(array) and not is_stuck


class Counterparts:
    """Finds the tensor of the first model that one of the second is likely to equal."""

    def __init__(self, values: Iterable[Value], observation: Observation) -> None:
        self._samples = observation.samples
        self._named: dict[Hashable, Value] = {}
        groups: dict[Hashable, list[Value]] = {}
        for value in values:
            self._named[value.name, value.dtype, value.rank, scheme(value)] = value
            if (group := self._group(value)) is not None:
                groups.setdefault(group, []).append(value)
        self._groups = {
            group: (members, np.stack([self._sketch(each) for each in members]))
            for group, members in groups.items()
        }

    def of(self, value: Value) -> Value | None:
        named = self._named.get((value.name, value.dtype, value.rank, scheme(value)))
        if named is not None and (
            not value.name or named.size not in (None, value.size or named.size)
        ):
            named = None
        if (group := self._group(value)) not in self._groups:
            return named
        (members, sketches), own = self._groups[group], self._sketch(value)
        distances = np.abs(sketches - own).sum(1)
        near = np.flatnonzero(distances < _NEAR * np.abs(own - own.mean() * (own.size > 1)).sum())
        if not near.size or any(members[place] is named for place in near):
            return named
        return members[int(near[distances[near].argmin()])]

    def _group(self, value: Value) -> Hashable:
        array = self._samples.get(value)
        if array is None or not array.size or not (value.dtype.is_float or scheme(value)):
            return None
        return value.dtype, value.shape, scheme(value), array.shape

    def _sketch(self, value: Value) -> Array:
        flat = sample(self._samples[value], _SKETCH).reshape(-1)
        return np.nan_to_num(flat.astype(np.float64), posinf=0, neginf=0)
