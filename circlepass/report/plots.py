"""Lays out the plots of a report. The template draws them, and escapes their text."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from circlepass.report.comparison import Comparison, worded
from circlepass.report.quantization import Quantized
from circlepass.runtime.footprint import Footprint

_WIDE, _NARROW, _HEIGHT = 960, 470, 240
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 20, 12, 42
_COLOURS = 8
_CEILING = 80
"""In dB. Layers that are exact would squeeze all the others into a corner."""


_Kind = Literal["line", "lines", "bars", "points"]
"""Of `lines`, each group has its own."""


class Mark(NamedTuple):
    x: float
    y: float
    group: str
    title: str


class Axis(NamedTuple):
    label: str
    ticks: list[tuple[float, str]]
    start: float
    end: float


@dataclass(frozen=True)
class Plot:
    """Its marks and axes are in pixels."""

    kind: _Kind
    caption: str
    marks: list[Mark]
    x: Axis
    y: Axis
    width: int
    height: int
    colours: dict[str, int]


def error_plots(comparison: Comparison) -> list[Plot]:
    marks = [
        Mark(n, min(e.snr, _CEILING), e.precision, f"{e.operator} {e.name}: {worded(e.snr)} dB")
        for n, e in enumerate(comparison.layers, 1)
    ]
    caption = "The SNR of each layer's result. A step down is a layer that loses."
    return _plots("line", caption, marks, "layer, in the order of the graph", "SNR in dB")


def precision_plots(quantized: Quantized) -> list[Plot]:
    marks = [
        Mark(n, each.weights, each.precision, f"{each.operator} {each.name}: {each.precision}")
        for n, each in enumerate(quantized.layers, 1)
    ]
    return _plots("bars", "The precision of each layer.", marks, "layer with weights", "weights")


def trade_plots(quantized: Quantized) -> list[Plot]:
    tried = sorted(quantized.candidates, key=lambda each: each.is_chosen)  # It is drawn on top.
    marks = [
        Mark(
            each.time,
            min(each.snr, _CEILING),
            "chosen" if each.is_chosen else "tried",
            f"{worded(each.snr)} dB, {each.bytes:,} bytes, {each.time:.2f} of the float time",
        )
        for each in tried
    ]
    sized = [mark._replace(x=each.bytes) for mark, each in zip(marks, tried, strict=True)]
    time = "estimated time, as a share of the float model's"
    return [
        *_plots("points", "Speed against SNR.", marks, time, "SNR in dB"),
        *_plots("points", "Size against SNR.", sized, "size in bytes", "SNR in dB"),
    ]


def memory_plots(footprint: Footprint) -> list[Plot]:
    """The two graphs differ in length, so each is stretched over the whole width."""
    marks = [
        Mark(
            100 * place / max(len(figures.live) - 1, 1),
            each.bytes,
            side,
            f"{side}, operator {place}, {each.operator}: {each.bytes:,} bytes",
        )
        for side, figures in (("before", footprint.before), ("after", footprint.after))
        for place, each in enumerate(figures.live)
    ]
    caption = "The tensors and scratch buffers that are alive at each operator."
    return _plots("lines", caption, marks, "place in the graph, in percent", "bytes")


def _plots(kind: _Kind, caption: str, marks: Sequence[Mark], x: str, y: str) -> list[Plot]:
    """One plot, or none if there is nothing to draw."""
    if not marks:
        return []
    width = _NARROW if kind == "points" else _WIDE
    xs = _Scale([each.x for each in marks], _LEFT, width - _RIGHT, is_count=kind != "points")
    floor = [0] if kind in ("bars", "lines") else []
    ys = _Scale([each.y for each in marks] + floor, _HEIGHT - _BOTTOM, _TOP)
    placed = [each._replace(x=xs.pixel(each.x), y=ys.pixel(each.y)) for each in marks]
    groups = sorted({each.group for each in marks})
    colours = {group: number % _COLOURS for number, group in enumerate(groups)}
    return [Plot(kind, caption, placed, xs.axis(x), ys.axis(y), width, _HEIGHT, colours)]


class _Scale:
    """Maps numbers to pixels, with ticks at round numbers."""

    def __init__(
        self, numbers: Sequence[float], start: float, end: float, is_count: bool = False
    ) -> None:
        low, high = min(numbers), max(numbers)
        rough = max((high - low) / 5, abs(high) / 100, float(is_count)) or 1
        power = 10 ** math.floor(math.log10(rough))
        self._step = next(n * power for n in (1, 2, 5, 10) if n * power >= rough)
        self._low = math.floor(low / self._step) * self._step
        self._high = max(math.ceil(high / self._step) * self._step, self._low + self._step)
        if is_count:
            self._low, self._high = low - 0.5, high + 0.5
        self._start, self._end = start, end

    def pixel(self, number: float) -> float:
        share = (number - self._low) / (self._high - self._low)
        return round(float(self._start + share * (self._end - self._start)), 1)

    def axis(self, label: str) -> Axis:
        ticks = [(self.pixel(each), _short(each)) for each in self._ticks()]
        return Axis(label, ticks, self._start, self._end)

    def _ticks(self) -> Iterable[float]:
        first, last = (round(each / self._step, 6) for each in (self._low, self._high))
        return (n * self._step for n in range(math.ceil(first), math.floor(last) + 1))


def _short(number: float) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= unit:
            return f"{number / unit:.4g}{suffix}"
    return f"{number:.4g}"
