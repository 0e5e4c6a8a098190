"""circlepass run"""

from __future__ import annotations

import os
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from circlepass.cli import common, job_options
from circlepass.cli.common import FILE, STREAM
from circlepass.errors import OutputError, UsageError
from circlepass.targets import find_target
from circlepass.wording import counted, printable

if TYPE_CHECKING:
    from circlepass.pipeline import Job


@click.command("run")
@click.argument("models", nargs=-1, required=True, type=FILE, metavar="IN...")
@click.option("-o", "--output", type=FILE, metavar="OUT", help="A file, a folder, or - for stdout.")
@click.option(
    "--pass",
    "passes",
    **job_options.PASS_NAMES,
    help="Run this pass in place of the default pipeline.",
)
@click.option("--also", **job_options.PASS_NAMES, help="Add this pass to the default pipeline.")
@job_options.skip_option
@job_options.target_option
@job_options.avoid_option
@job_options.oldest_runtime_option
@job_options.max_arena_option
@click.option(
    "--max-size",
    metavar="512KB|least",
    callback=job_options.read_limit,
    help="Make the file fit, by dropping inner names and other data that no runtime reads.",
)
@job_options.input_shape_option
@common.input_type_option
@common.output_type_option
@click.option("--verify/--no-verify", default=True, help="Compare before and after.  [default: on]")
@common.inputs_option
@common.runtime_option
@common.strict_option
@job_options.report_option
@click.option("--explain", is_flag=True, help="Say why each near miss was not rewritten.")
@click.option("--stop-after", type=click.IntRange(0), metavar="N", help="Apply only N rewrites.")
@common.plugin_option
@click.option("--check", is_flag=True, help="Write nothing; exit with 1 if anything would change.")
def command(
    models: tuple[str, ...],
    output: str | None,
    passes: tuple[str, ...],
    also: tuple[str, ...],
    skip: tuple[str, ...],
    avoid: tuple[str, ...],
    target: str | None,
    shapes: tuple[str, ...],
    verify: bool,
    strict: bool,
    report: tuple[str, ...],
    plugins: tuple[str, ...],
    check: bool,
    **options: Any,
) -> None:
    """Optimize models, verify them, and write them."""
    from circlepass.pipeline import Job
    from circlepass.rewrite.registry import select

    job = Job(
        passes=job_options.split_names(passes) if passes else None,
        plugins=common.plugin_passes(plugins),
        input_shapes=dict(map(job_options.named_shape, shapes)),
        also=job_options.split_names(also),
        skip=job_options.split_names(skip),
        avoid=job_options.split_names(avoid),
        target=target and find_target(target, "tflite"),
        verify=verify and not check,
        strict=strict and not check,
        suggests=True,
        **options,
    )
    # A wrong name is told once, and first.
    select(job.passes, find_target(None, "tflite"), job.skip, job.plugins, job.also)
    job_options.check_reports(report, models, output)
    outputs = [None] * len(models) if check else _outputs(models, output)
    statuses = []
    for model, destination in zip(models, outputs, strict=True):
        if len(models) > 1 and not check:
            click.secho(printable(f"{model} -> {destination}"), bold=True)
        try:
            statuses.append(_optimize(model, destination, job, report))
        except Exception as error:
            message, status = common.explained(error)
            names_itself = len(models) == 1 or model in message
            common.complain(message if names_itself else f"{model}: {message}")
            statuses.append(status)
    sys.exit(max(statuses))


def _optimize(model: str, output: str | None, job: Job, reports: tuple[str, ...]) -> int:
    from circlepass.pipeline import run_job
    from circlepass.report.text import line, near_miss_text, obstacle_text, report_text

    with common.progress("Reading") as tell:
        packed, report = run_job(common.source_of(model), replace(job, progress=tell))
        if output is None:
            total = counted(sum(report.rewrites_by_pass.values()), "rewrite")
            total += "".join(f", the shape of {name!r}" for name in report.input_shapes)
            total += "".join(f", {part}" for part in report.stripped)
            verdict = f"would change: {total}" if report.changed else "would not change"
            notes = [each for each in report.notes if job.explain and each not in report.obstacles]
            text = [*near_miss_text(report), *map(line, notes), line(f"{model} {verdict}")]
            text += obstacle_text(report) if job.target or job.passes is None else ()
        else:
            tell("Writing")
            common.deliver(packed, output)
    for path in reports:
        report.save(path)
    is_taken = any(map(common.is_stream, (output, *reports)))
    common.say(text if output is None else report_text(report), to_stderr=is_taken)
    return int(output is None and report.changed)


def _outputs(models: tuple[str, ...], output: str | None) -> list[str | None]:
    if output is None:
        raise UsageError("say where to write with -o OUT, or use --check")
    if len(models) == 1 and not (output.endswith(("/", os.sep)) or os.path.isdir(output)):
        return [output]
    if STREAM in models or common.is_stream(output):
        raise UsageError("- stands for one model, and cannot go with a folder or several models")
    name, count = Counter(Path(model).name for model in models).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{count} models are named {name}, and would overwrite each other")
    try:
        Path(output).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"cannot use {output} as a folder: {error.strerror}") from None
    return [str(Path(output, Path(model).name)) for model in models]
