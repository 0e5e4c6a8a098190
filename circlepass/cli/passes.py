"""circlepass passes"""

from __future__ import annotations

import click

from circlepass.cli import common


@click.command("passes")
@click.argument("name", required=False, shell_complete=common.completing(common.pass_names))
@common.plugin_option
def command(name: str | None, plugins: tuple[str, ...]) -> None:
    """List the passes, or describe one."""
    from circlepass.report.catalogue import catalogue_text, pass_text
    from circlepass.rewrite.plugins import installed_passes
    from circlepass.rewrite.registry import families, find_pass

    groups = families() | {"plugins": common.plugin_passes(plugins) + installed_passes()}
    if name is None:
        common.say(catalogue_text(groups))
    else:
        known = {each.name: each for group in groups.values() for each in group}
        common.say(pass_text(find_pass(name, known)))
