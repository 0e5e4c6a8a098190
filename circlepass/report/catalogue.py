"""The list of passes, for a terminal and for the manual."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from rich.console import RenderableType
from rich.text import Text

from circlepass.report.text import line, table
from circlepass.rewrite import Pass
from circlepass.rewrite.registry import is_default
from circlepass.targets import all_targets, find_target, target_names
from circlepass.targets.litert.releases import EARLIEST, back_to


def _is_for_old_runtimes(entry: Pass) -> bool:
    return is_default(entry, back_to(EARLIEST, find_target(None, "tflite"), "tflite"))


def when_it_runs(entry: Pass) -> str:
    targets = [each.name for each in all_targets() if is_default(entry, each)]
    if not targets:
        if _is_for_old_runtimes(entry):
            return "old runtimes"
        if entry.losses:
            return "named, lossy" if entry.is_lossy else "named, with a lossy form"
        return "named"
    if entry.decomposes:
        return "where needed"
    return "default" if targets == target_names() else ", ".join(targets)


def loss(entry: Pass) -> str:
    if not entry.losses:
        return ""
    lead = "Lossy" if entry.is_lossy else "When named, also a lossy form"
    return f"{lead}: {'; '.join(entry.losses)}."


def catalogue_text(families: Mapping[str, Sequence[Pass]]) -> Iterator[RenderableType]:
    for family, passes in families.items():
        if passes:
            rows = [(each.name, when_it_runs(each), each.summary) for each in passes]
            listed = table([family, "runs", ""], rows, left=3)
            listed.columns[0].no_wrap = True
            yield from (listed, Text())


def pass_text(entry: Pass) -> Iterator[Text]:
    yield line(entry.name, "bold")
    yield line(entry.summary)
    targets = [each.name for each in all_targets() if is_default(entry, each)]
    if not targets and _is_for_old_runtimes(entry):
        yield line("Runs where --oldest-runtime needs it, and when named.")
    elif not targets:
        yield line("Runs only when named.")
    elif entry.decomposes:
        yield line("Runs where the target needs it, and everywhere when named.")
    else:
        yield line(f"In the default pipeline for {', '.join(targets)}.")
    if entry.losses:
        yield line(loss(entry), "yellow")
