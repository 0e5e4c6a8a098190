"""circlepass inspect"""

from __future__ import annotations

import click

from circlepass.cli import common


@click.command("inspect")
@click.argument("model", type=common.FILE)
@common.json_option
@click.option("--graph", is_flag=True, help="List the operators with their tensors instead.")
def command(model: str, as_json: bool, graph: bool) -> None:
    """Show what a model holds, and which runtimes can run it."""
    from circlepass.formats import load
    from circlepass.report.inspection import inspection
    from circlepass.report.inspection_text import inspection_text, listing

    if graph and as_json:
        raise click.UsageError("--graph and --json do not go together")
    loaded = load(common.source_of(model))
    if graph:
        click.echo("\n".join(listing(loaded)))
        return
    with common.progress("Inspecting"):
        facts = inspection(loaded)
    if as_json:
        common.say_json(facts)
    else:
        common.say(inspection_text(model, facts))
