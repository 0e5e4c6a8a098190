"""What `quantize` chose and measured, as plain data."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from circlepass.wording import counted


@dataclass(frozen=True)
class LayerPrecision:
    name: str
    """The name of its result."""
    operator: str
    precision: str
    weights: int
    snr: float | None
    """The estimate for the outputs if it alone were quantized. None if the search needed none."""


@dataclass(frozen=True)
class Candidate:
    """A model that the search measured, before the pipeline ran on it."""

    time: float
    """The target's estimate, as a share of the float model's."""
    bytes: int
    snr: float
    score: float | None
    is_chosen: bool


@dataclass(frozen=True)
class Quantized:
    snr: dict[str, float]
    """For each output of the written file, on the samples that were held out."""
    score: float | None
    """By the user's metric."""
    runtime: str
    calibration_samples: int
    held_out_samples: int
    equalized: int
    layers: list[LayerPrecision]
    candidates: list[Candidate]

    def by_precision(self) -> list[tuple[str, int, int]]:
        """Each precision, with its numbers of layers and of weights."""
        counts = Counter(each.precision for each in self.layers)
        return [
            (name, count, sum(each.weights for each in self.layers if each.precision == name))
            for name, count in counts.most_common()
        ]

    def verdict(self) -> str:
        score = "" if self.score is None else f" and a score of {self.score:.4g}"
        return (
            f"Quantized: {min(self.snr.values()):.1f} dB{score} in {self.runtime}, on "
            f"{counted(self.held_out_samples, 'sample')} that took no part in calibration."
        )
