"""The options that describe a job and its reports, and the reading of their values."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from circlepass.cli import common
from circlepass.cli.common import FILE
from circlepass.errors import OutputError, UsageError
from circlepass.targets import target_names

PASS_NAMES: dict[str, Any] = {
    "multiple": True,
    "metavar": "NAME",
    "shell_complete": common.completing(common.pass_names),
}


def read_limit(_: click.Context, option: click.Parameter, text: str | None) -> int | str | None:
    from circlepass.pipeline import limits

    return limits.read_limit(option.opts[0], text)


target_option = click.option(
    "--target",
    metavar="NAME|FILE.py",
    shell_complete=common.completing(target_names),
    help=f"The runtime that is to run the result: {', '.join(target_names())}, or a file that "
    "describes your own.  [default: litert, or onert for .circle]",
)
avoid_option = click.option(
    "--avoid", multiple=True, metavar="OP", help="Keep this operator out of the result."
)
oldest_runtime_option = click.option(
    "--oldest-runtime", metavar="2.14", help="The oldest TensorFlow Lite that is to run the result."
)
input_shape_option = click.option(
    "--input-shape", "shapes", multiple=True, metavar="NAME=1,128", help="Fix a dynamic input."
)
max_arena_option = click.option(
    "--max-arena",
    metavar="256KB|least",
    callback=read_limit,
    help="Make the model run in this much of tflite-micro's arena.",
)
skip_option = click.option("--skip", **PASS_NAMES, help="Leave this pass out.")
report_option = click.option(
    "--report", type=FILE, metavar="F.json|F.html", multiple=True, help="Write a report."
)


def split_names(names: tuple[str, ...]) -> list[str]:
    return [name for group in names for name in group.split(",")]


def named_shape(argument: str) -> tuple[str, tuple[int, ...]]:
    name, equals, sizes = argument.rpartition("=")
    try:
        if equals:
            return name.strip(), tuple(map(int, sizes.strip(" []()").replace("x", ",").split(",")))
    except ValueError:
        pass
    raise UsageError(f"--input-shape takes NAME=1,128, not {argument!r}")


def check_reports(reports: tuple[str, ...], models: tuple[str, ...], output: str | None) -> None:
    from circlepass.formats.files import is_standard_output

    if reports and len(models) > 1:
        raise UsageError("--report takes one model at a time")
    if sum(map(common.is_stream, (output, *reports))) > 1:
        raise UsageError("only one of the model and its reports can go to standard output")
    for report in map(Path, reports):
        if report.suffix.lower() not in (".json", ".html", ".htm") and not is_standard_output(
            report
        ):
            raise UsageError(f"a report's name ends in .json or .html, and {report} does not")
        if report.resolve() in [Path(each).resolve() for each in (*models, output) if each]:
            raise UsageError(f"the report would overwrite the model {report}")
        if not report.parent.is_dir():
            raise OutputError(f"cannot write {report}: there is no folder {report.parent}")
