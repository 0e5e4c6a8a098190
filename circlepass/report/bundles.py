"""Reports on a bundle, made from those on its models."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from circlepass.formats import Bundle
from circlepass.report.inspection import FORMAT_VERSION, inspection
from circlepass.report.placement import RUNS
from circlepass.report.report import Report, Summary
from circlepass.verify.verdict import together
from circlepass.wording import by_name, counted, printable

if TYPE_CHECKING:
    from rich.console import RenderableType


def bundle_report(
    bundle: Bundle, size: int, target: str, models: Sequence[tuple[str, Report]]
) -> Report:
    reports = [each for _, each in models]
    notes = by_name((name, note) for name, each in models for note in each.notes)
    return Report(
        bundle.format,
        target,
        list(dict.fromkeys(name for each in reports for name in each.passes)),
        _total(len(bundle.source.data), [each.before for each in reports]),
        _total(size, [each.after for each in reports]),
        [kind for each in reports for kind in each.rewrites],
        [site for each in reports for site in each.sites],
        [miss for each in reports for miss in each.near_misses],
        notes if models else ["The bundle holds no model."],
        together([(name, each.verification) for name, each in models]),
        {name: shape for each in reports for name, shape in each.input_shapes.items()},
        [example for each in reports for example in each._examples],
        list(models),
        by_name((name, obstacle) for name, each in models for obstacle in each.obstacles),
        [stretch for each in reports for stretch in each._stretches],
        advice=list(dict.fromkeys(advice for each in reports for advice in each.advice)),
        suggestions=[suggestion for each in reports for suggestion in each.suggestions],
        _runtime=reports[0]._runtime if reports else None,
    )


def _total(size: int, parts: Sequence[Summary]) -> Summary:
    operators = sum((Counter(each.operators) for each in parts), Counter[str]())
    needs = [each.oldest_runtime for each in parts if each.oldest_runtime]
    newest = max(needs, key=lambda each: each.release, default=None)
    runs = min((each.runs for each in parts), key=list(RUNS).index, default="yes")
    faults = [fault for each in parts for fault in each.faults]
    return Summary(size, dict(sorted(operators.items())), newest, runs, faults)


def contents(bundle: Bundle) -> dict[str, Any]:
    """As schema/bundle.schema.json describes it."""
    members = [
        {
            "name": each.name,
            "bytes": len(each.source.data),
            "model": inspection(each.model()) if each.is_model else None,
        }
        for each in bundle.leaves()
    ]
    facts = {"format": bundle.format, "bytes": len(bundle.source.data), "members": members}
    return {"format_version": FORMAT_VERSION} | facts


def contents_text(name: str, facts: dict[str, Any]) -> Iterator[RenderableType]:
    from circlepass.report.inspection_text import inspection_text  # Rich is slow to import.
    from circlepass.report.text import line, table

    members = facts["members"]
    about = f"{facts['format']}, {facts['bytes']:,} bytes, {counted(len(members), 'member')}"
    yield line(f"{name}: {about}", "bold")
    rows = [(each["name"], "model" * bool(each["model"]), each["bytes"]) for each in members]
    yield table(["member", "", "bytes"], rows, left=2)
    for each in members:
        if each["model"]:
            yield from (line(""), *inspection_text(each["name"], each["model"]))


def listing_of(bundle: Bundle) -> Iterator[str]:
    from circlepass.report.inspection_text import listing

    for each in bundle.leaves():
        if each.is_model:
            yield from (printable(each.name), *listing(each.model()))
