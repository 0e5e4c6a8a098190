"""circlepass compare"""

from __future__ import annotations

import click

from circlepass.cli import common, job_options
from circlepass.cli.common import FILE
from circlepass.errors import UsageError
from circlepass.targets import target_names


@click.command("compare")
@click.argument("first", type=FILE, metavar="FLOAT")
@click.argument("second", type=FILE, metavar="OTHER")
@click.option(
    "--inputs",
    type=FILE,
    required=True,
    metavar="F.npz|FOLDER",
    help="Real samples for the float model: a stack in an .npz, or a folder of .npz or .npy files.",
)
@click.option(
    "--target",
    metavar="NAME|FILE.py",
    shell_complete=common.completing(target_names),
    help="The runtime that is to run OTHER.  [default: litert, or onert for .circle]",
)
@job_options.report_option
@common.json_option
def command(
    first: str, second: str, inputs: str, target: str | None, report: tuple[str, ...], as_json: bool
) -> None:
    """Say what quantizing cost: error, size, speed, memory, and the layers that lose most."""
    from circlepass.pipeline import Job
    from circlepass.quantizer.comparison import compare_job
    from circlepass.report.text import comparison_text, line

    job_options.check_reports(report, (first,), None if common.is_stream(second) else second)
    is_taken = any(map(common.is_stream, report))
    if is_taken and as_json:
        raise UsageError("only one of --json and --report can go to standard output")
    with common.progress("Reading") as tell:
        sources = common.source_of(first), common.source_of(second)
        result = compare_job(*sources, inputs, Job(target=target, progress=tell))
    for path in report:
        result.save(path)
    if as_json:
        common.say_json(result.to_dict())
    else:
        common.say([*comparison_text(result), line(result.verdict())], to_stderr=is_taken)
