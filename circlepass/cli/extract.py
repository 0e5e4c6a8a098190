"""circlepass extract"""

from __future__ import annotations

import click

from circlepass.cli import common
from circlepass.errors import UsageError


@click.command("extract")
@click.argument("model", type=common.FILE, metavar="IN")
@click.option("-o", "--output", type=common.FILE, required=True, metavar="OUT")
@click.option("--from", "starts", multiple=True, metavar="TENSOR", help="A new input.")
@click.option("--to", "ends", multiple=True, metavar="TENSOR", help="A new output.")
def command(model: str, output: str, starts: tuple[str, ...], ends: tuple[str, ...]) -> None:
    """Cut a runnable model out between named tensors.

    `circlepass inspect --graph` lists the names. Inputs of the model that the part still needs
    stay inputs. Without --to, the outputs stay.
    """
    from circlepass.formats import load, pack
    from circlepass.ir.extraction import extract

    if not starts and not ends:
        raise UsageError("say where to cut with --from TENSOR or --to TENSOR")
    common.deliver(pack(extract(load(common.source_of(model)), starts, ends)), output)
