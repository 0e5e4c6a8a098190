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
    from circlepass.formats import Bundle, load_any
    from circlepass.report import bundles
    from circlepass.report.inspection import inspection
    from circlepass.report.inspection_text import inspection_text, listing

    if graph and as_json:
        raise click.UsageError("--graph and --json do not go together")
    loaded = load_any(common.source_of(model))
    if graph:
        lines = bundles.listing_of(loaded) if isinstance(loaded, Bundle) else listing(loaded)
        click.echo("\n".join(lines))
        return
    with common.progress("Inspecting"):
        facts = bundles.contents(loaded) if isinstance(loaded, Bundle) else inspection(loaded)
    if as_json:
        common.say_json(facts)
    else:
        as_text = bundles.contents_text if isinstance(loaded, Bundle) else inspection_text
        common.say(as_text(model, facts))
