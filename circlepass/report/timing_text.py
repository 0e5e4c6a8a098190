"""What `bench` prints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.text import Text

from circlepass.report.text import line, table
from circlepass.runtime.timing import Benchmark, Comparison
from circlepass.wording import counted

_LEAST_SHARE = 0.01


def benchmark_text(names: Sequence[str], result: Benchmark) -> Iterator[RenderableType]:
    for comparison in (result, *result.other_signatures):
        if comparison is not result:
            yield Text()
        if result.other_signatures:
            key = comparison.signature
            yield line("The main graph" if key is None else f"Signature {key}", "bold")
        yield from _times(names, comparison)
        yield from _shares(names, comparison)
        yield from _remarks(names, comparison)
        if comparison.speedup_spread is not None:
            low, high = comparison.speedup_spread
            yield line(
                f"{names[1]} is {comparison.speedup:.2f} times as fast as {names[0]} "
                f"(quartiles {low:.2f} to {high:.2f}, {comparison.cpu_speedup:.2f} in CPU time, "
                f"{comparison.rounds} rounds, {counted(result.threads, 'thread')})",
                "bold",
            )


def _times(names: Sequence[str], comparison: Comparison) -> Iterator[RenderableType]:
    rows = [
        (
            name,
            f"{each.milliseconds:.4g}",
            "{:.4g} to {:.4g}".format(*each.spread),
            f"{each.cpu_milliseconds:.4g}",
            each.partitions,
        )
        for name, each in zip(names, comparison.models, strict=True)
        if each.spread
    ]
    if rows:
        yield table(["model", "median ms", "quartiles", "CPU ms", "XNNPACK partitions"], rows)
        yield Text()


def _shares(names: Sequence[str], comparison: Comparison) -> Iterator[RenderableType]:
    pairs = zip(names, comparison.models, strict=True)
    columns = [(name, timing.shares) for name, timing in pairs if timing.shares]
    kinds = {kind: None for _, each in columns for kind in each if each[kind] >= _LEAST_SHARE}
    if kinds:
        rows = [
            (kind, *(f"{each[kind]:.0%}" if kind in each else "" for _, each in columns))
            for kind in kinds
        ]
        yield table(["share of the time", *(name for name, _ in columns)], rows)
        yield Text()


def _remarks(names: Sequence[str], comparison: Comparison) -> Iterator[RenderableType]:
    for name, timing in zip(names, comparison.models, strict=True):
        if timing.error is not None:
            yield line(f"{name}: It cannot run as it is: {timing.error}", "yellow")
            continue
        outside = ", ".join(f"{count} {kind}" for kind, count in timing.outside.items())
        yield line(f"{name}: outside XNNPACK: {outside or 'nothing'}")
        yield from (line(f"{name}: {note}", "yellow") for note in timing.notes)
