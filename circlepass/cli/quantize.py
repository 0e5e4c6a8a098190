"""circlepass quantize"""

from __future__ import annotations

from typing import Any

import click

from circlepass.cli import common, job_options
from circlepass.cli.common import FILE
from circlepass.errors import UsageError


@click.command("quantize")
@click.argument("model", type=FILE, metavar="IN")
@click.option(
    "-o", "--output", type=FILE, required=True, metavar="OUT", help="A file, or - for stdout."
)
@click.option(
    "--inputs",
    type=FILE,
    required=True,
    metavar="F.npz|FOLDER",
    help="Real samples: a stack in an .npz, or a folder of .npz or .npy files.",
)
@click.option(
    "--min-snr",
    type=float,
    metavar="DB",
    help="Make the fastest file that reaches this.  [default: 30, without --max-size]",
)
@click.option(
    "--max-size",
    metavar="13MB",
    callback=job_options.read_limit,
    help="Make the most faithful file that fits.",
)
@job_options.max_arena_option
@job_options.target_option
@job_options.avoid_option
@job_options.oldest_runtime_option
@job_options.input_shape_option
@common.input_type_option
@common.output_type_option
@job_options.skip_option
@click.option(
    "--verify/--no-verify", default=True, help="Check the rewrites around it.  [default: on]"
)
@common.strict_option
@job_options.report_option
def command(
    model: str,
    output: str,
    inputs: str,
    min_snr: float | None,
    max_size: int | str | None,
    shapes: tuple[str, ...],
    skip: tuple[str, ...],
    avoid: tuple[str, ...],
    report: tuple[str, ...],
    **options: Any,
) -> None:
    """Quantize a float model to a budget of error or size."""
    from circlepass.pipeline import Job
    from circlepass.quantizer.job import Budget, quantize_job
    from circlepass.report.text import report_text

    if isinstance(max_size, str):
        raise UsageError("quantize takes bytes for --max-size: the least would ruin most models")
    budget = Budget(min_snr, max_size)
    job_options.check_reports(report, (model,), output)
    with common.progress("Reading") as tell:
        job = Job(
            skip=job_options.split_names(skip),
            avoid=job_options.split_names(avoid),
            input_shapes=dict(map(job_options.named_shape, shapes)),
            progress=tell,
            **options,
        )
        packed, result = quantize_job(common.source_of(model), inputs, budget, job)
        tell("Writing")
        common.deliver(packed, output)
    for path in report:
        result.save(path)
    common.say(report_text(result), to_stderr=any(map(common.is_stream, (output, *report))))
