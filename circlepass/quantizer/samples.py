"""The user's samples, divided into those that calibrate and those that judge."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from circlepass.errors import UsageError
from circlepass.ir import Model
from circlepass.runtime.given import Given
from circlepass.runtime.inputs import entries
from circlepass.runtime.samples import InputSource, Samples
from circlepass.wording import counted

FEWEST = 4
_HELD_OUT_SHARE, _MOST_HELD_OUT = 4, 64


class Split:
    """A quarter of the samples is held out. The others stream."""

    def __init__(self, source: InputSource, model: Model) -> None:
        self._samples = Samples(source, model)
        kinds = self._samples.signatures
        if len(kinds) < FEWEST:
            raise UsageError(
                f"quantizing takes at least {FEWEST} samples, and was given "
                f"{counted(len(kinds), 'sample')}: some calibrate, and others measure the result"
            )
        self._held: set[int] = set()
        for kind in dict.fromkeys(kinds):
            # Drawn, since samples are often sorted, or take turns.
            numbers = [number for number, each in enumerate(kinds) if each == kind]
            count = min(max(len(numbers) // _HELD_OUT_SHARE, len(numbers) > 1), _MOST_HELD_OUT)
            self._held.update(np.random.default_rng(0).permutation(numbers)[:count].tolist())
        self.held_out = [each for number, each in enumerate(self._samples) if number in self._held]
        self.calibration_count = len(kinds) - len(self._held)
        self.first = next(self._samples.named())
        for entry in entries(model):
            if not any(entry.signature in each for each in self.held_out):
                key = next(each.key for each in model.signatures if each.graph is entry.graph)
                raise UsageError(
                    f"too few samples feed the signature {key!r}: "
                    f"name its inputs as in '{key}/NAME'"
                )

    def calibration(self) -> Iterator[Given]:
        return (each for number, each in enumerate(self._samples) if number not in self._held)
