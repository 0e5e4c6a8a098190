"""circlepass convert"""

from __future__ import annotations

import click

from circlepass.cli import common


@click.command("convert")
@click.argument("model", type=common.FILE, metavar="IN")
@click.option("-o", "--output", type=common.FILE, required=True, metavar="OUT")
def command(model: str, output: str) -> None:
    """Turn a .tflite into a .circle, or back.

    Going back lowers Circle's own operators, or names those that it cannot lower.
    """
    from circlepass.formats import load, pack
    from circlepass.formats.conversion import convert

    loaded = load(common.source_of(model))
    with common.progress("Converting"):
        convert(loaded)
        common.deliver(pack(loaded), output)
