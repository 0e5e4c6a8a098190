"""circlepass quantize"""

from __future__ import annotations

import re
from typing import Any

import click

from circlepass.cli import common
from circlepass.cli.common import FILE
from circlepass.cli.run import _NAMES, _check_reports, _shape, _split
from circlepass.errors import UsageError
from circlepass.targets import target_names

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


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
@click.option("--max-size", metavar="13MB", help="Make the most faithful file that fits.")
@click.option(
    "--target",
    metavar="NAME|FILE.py",
    shell_complete=common.completing(target_names),
    help=f"The runtime that is to run the result: {', '.join(target_names())}, or a file that "
    "describes your own.  [default: litert, or onert for .circle]",
)
@click.option("--avoid", multiple=True, metavar="OP", help="Keep this operator out of the result.")
@click.option(
    "--oldest-runtime", metavar="2.14", help="The oldest TensorFlow Lite that is to run the result."
)
@click.option(
    "--input-shape", "shapes", multiple=True, metavar="NAME=1,128", help="Fix a dynamic input."
)
@common.input_type_option
@common.output_type_option
@click.option("--skip", **_NAMES, help="Leave this pass out.")
@click.option(
    "--verify/--no-verify", default=True, help="Check the rewrites around it.  [default: on]"
)
@common.strict_option
@click.option("--report", type=FILE, metavar="F.json|F.html", multiple=True, help="Write a report.")
def command(
    model: str,
    output: str,
    inputs: str,
    min_snr: float | None,
    max_size: str | None,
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

    budget = Budget(min_snr, None if max_size is None else _bytes(max_size))
    _check_reports(report, (model,), output)
    with common.progress("Reading") as tell:
        job = Job(
            skip=_split(skip),
            avoid=_split(avoid),
            input_shapes=dict(map(_shape, shapes)),
            progress=tell,
            **options,
        )
        packed, result = quantize_job(common.source_of(model), inputs, budget, job)
        tell("Writing")
        common.deliver(packed, output)
    for path in report:
        result.save(path)
    common.say(report_text(result), to_stderr=any(map(common.is_stream, (output, *report))))


def _bytes(text: str) -> int:
    found = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) *([kmg]i?)?b?", text.strip().lower())
    if found is None:
        raise UsageError(f"--max-size takes bytes, as in 13MB, 256KiB or 90000, not {text!r}")
    return round(float(found[1]) * _UNITS[found[2] or ""])
