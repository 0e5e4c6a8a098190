"""The report as one page that needs no network and runs no script."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import jinja2

from circlepass.ir import Graph
from circlepass.report import interface, plots
from circlepass.report.comparison import FIGURE_HEADERS, LAYER_HEADERS, OUTPUT_HEADERS, Comparison
from circlepass.report.drawing import drawing
from circlepass.report.placement import Stretch
from circlepass.report.text import (
    failure,
    gains,
    report_notes,
    site_lines,
    suggestion_lines,
    verdict,
)
from circlepass.wording import counted, printable

if TYPE_CHECKING:
    from circlepass.report.report import Report

_LISTED = 200
"""Places and near misses past this many are left to the JSON report."""


def page(
    report: Report, examples: list[tuple[Graph, Graph] | None], stretches: list[Stretch]
) -> str:
    before, after = Counter(report.before.operators), Counter(report.after.operators)
    return (
        _environment()
        .get_template("report.html")
        .render(
            report=report,
            verdict=failure(report) + verdict(report.verification),
            has_failed=bool(failure(report)),
            suggestions=suggestion_lines(report),
            gains=list(gains(report)),
            sites=list(site_lines(report)),
            notes=list(report_notes(report)),
            chart=[(kind, before[kind], after[kind]) for kind, _ in (before | after).most_common()],
            kinds=[
                (kind, example and [drawing(graph) for graph in example])
                for kind, example in zip(report.rewrites, examples, strict=True)
            ],
            stretches=stretches,
            interface=interface,
            comparison=report.comparison,
            quantized=report.quantization,
            listed=_LISTED,
            counted=counted,
        )
    )


def comparison_page(comparison: Comparison) -> str:
    template = _environment().get_template("comparison.html")
    return template.render(comparison=comparison, quantized=None)


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("circlepass.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda item: printable(item) if type(item) is str else item,
    )
    environment.globals.update(
        plots=plots,
        rows=lambda items: [each.row() for each in items],
        FIGURE_HEADERS=FIGURE_HEADERS,
        LAYER_HEADERS=LAYER_HEADERS,
        OUTPUT_HEADERS=OUTPUT_HEADERS,
    )
    return environment
