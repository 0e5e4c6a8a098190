"""What a quantized file cost, against its float model. schema/compare.schema.json describes it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from circlepass.formats import write_file
from circlepass.runtime.footprint import Footprint
from circlepass.wording import counted

FORMAT_VERSION = 1
FIGURE_HEADERS = "", "float", "quantized", "ratio"
OUTPUT_HEADERS = "output", "SNR in dB", "cosine", "top-1 agreement"
LAYER_HEADERS = "#", "layers that lose most", "operator", "precision", "dB in", "dB out"

_WORST, _NAME_WIDTH = 5, 30
_LOSS = 0.1
"""In dB. A smaller step is within the error of measuring."""
_EXACT = 100
"""In dB. Float32 arithmetic alone moves a result that far."""


@dataclass(frozen=True)
class Figures:
    bytes: int
    milliseconds: float | None
    """The CPU time of one run in LiteRT, on this machine."""
    peak_memory: int | None
    """The most bytes of computed tensors that are alive at once."""


@dataclass(frozen=True)
class OutputFidelity:
    name: str
    snr: float
    cosine: float | None
    top1_agreement: float | None

    def row(self) -> tuple[str, ...]:
        cosine = "-" if self.cosine is None else f"{self.cosine:.5f}"
        top1 = "-" if self.top1_agreement is None else f"{self.top1_agreement:.1%}"
        return self.name, worded(self.snr), cosine, top1


@dataclass(frozen=True)
class LayerError:
    name: str
    """The name of its result in the float model."""
    operator: str
    precision: str
    snr_in: float
    """That of its noisiest input."""
    snr: float

    @property
    def added_noise(self) -> float:
        return float(10 ** (-self.snr / 10) - 10 ** (-self.snr_in / 10))

    def row(self) -> tuple[str, ...]:
        name = self.name if len(self.name) <= _NAME_WIDTH else f"…{self.name[1 - _NAME_WIDTH :]}"
        return name, self.operator, self.precision, worded(self.snr_in), worded(self.snr)


def worded(snr: float) -> str:
    return f"{snr:.1f}" if snr < _EXACT else f">{_EXACT}"


@dataclass(frozen=True, repr=False)
class Comparison:
    """The attributes are the fields of the JSON document."""

    target: str
    runtime: str
    samples: int
    before: Figures
    after: Figures
    outputs: list[OutputFidelity]
    layers: list[LayerError]
    """In the order in which they run."""
    warnings: list[str]
    notes: list[str]
    footprint: Footprint | None = None

    @property
    def snr(self) -> float:
        """That of the worst output."""
        return min((each.snr for each in self.outputs), default=_EXACT)

    @property
    def worst_layers(self) -> list[LayerError]:
        losing = [each for each in self.layers if each.snr < min(each.snr_in - _LOSS, _EXACT)]
        # A float operator only magnifies the noise that it gets, and a user cannot change that.
        losing = [each for each in losing if each.precision != "float32"] or losing
        return sorted(losing, key=lambda each: -each.added_noise)[:_WORST]

    def layer_rows(self) -> list[tuple[str, ...]]:
        """The worst layers, with their numbers, since converters give many the same name."""
        return [(str(self.layers.index(each) + 1), *each.row()) for each in self.worst_layers]

    def rows(self) -> Iterator[tuple[str, str, str, str]]:
        """Each figure with its name: of the float model, of the other, and their ratio."""
        before, after = self.before, self.after
        for label, old, new in (
            ("size in bytes", before.bytes, after.bytes),
            ("milliseconds on this CPU", before.milliseconds, after.milliseconds),
            ("peak bytes of activations", before.peak_memory, after.peak_memory),
            *(self.footprint.rows() if self.footprint else ()),
        ):
            yield label, _figure(old), _figure(new), f"{new / old:.2f}x" if old and new else ""

    def verdict(self) -> str:
        samples = counted(self.samples, "sample")
        return f"The worst output has {worded(self.snr)} dB in {self.runtime}, on {samples}."

    def to_dict(self) -> dict[str, Any]:
        worst = [asdict(each) for each in self.worst_layers]
        derived = {"snr": self.snr, "worst_layers": worst}
        return {"format_version": FORMAT_VERSION} | asdict(self) | derived

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page if `path` ends in .html, and else JSON."""
        if Path(path).suffix.lower() in (".html", ".htm"):
            from circlepass.report.html import comparison_page  # Jinja is slow to import.

            text = comparison_page(self)
        else:
            text = json.dumps(self.to_dict(), indent=2) + "\n"
        write_file(Path(path), [text.encode()])

    def __repr__(self) -> str:
        from circlepass.report.text import comparison_text, line, plain  # So is Rich.

        return plain([*comparison_text(self), line(self.verdict())])


def _figure(number: float | None) -> str:
    if number is None:
        return "-"
    return f"{number:,.0f}" if isinstance(number, int) or number >= 100 else f"{number:.3g}"
