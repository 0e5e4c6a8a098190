"""circlepass bench"""

from __future__ import annotations

from dataclasses import asdict

import click

from circlepass.cli import common

_FORMAT_VERSION = 1


@click.command("bench")
@click.argument("first", type=common.FILE, metavar="A")
@click.argument("second", type=common.FILE, metavar="[B]", required=False)
@common.inputs_option
@click.option("--threads", type=click.IntRange(1, 256), default=1, show_default=True, metavar="N")
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=3,
    show_default=True,
    metavar="S",
    help="Time for at least this long.",
)
@common.json_option
def command(
    first: str, second: str | None, inputs: str | None, threads: int, seconds: float, as_json: bool
) -> None:
    """Time each signature of one model, or of two in turns, in LiteRT."""
    from circlepass.formats import load
    from circlepass.report.timing_text import benchmark_text
    from circlepass.runtime.timing import benchmark

    names = [first] if second is None else [first, second]
    models = [load(common.source_of(name)) for name in names]
    with common.progress("Timing"):
        result = benchmark(models, inputs, threads=threads, seconds=seconds)
    if as_json:
        common.say_json({"format_version": _FORMAT_VERSION} | asdict(result))
    else:
        common.say(benchmark_text(names, result))
