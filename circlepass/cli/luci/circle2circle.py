"""circlepass circle2circle"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from circlepass import __version__
from circlepass.wording import printable

if TYPE_CHECKING:
    import argparse

UNPARSED = {"ignore_unknown_options": True, "help_option_names": []}
"""luci's conventions are argparse's, so click only hands the words on."""


@click.command("circle2circle", context_settings=UNPARSED)
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
def command(words: tuple[str, ...]) -> None:
    """Stand in for luci's circle2circle."""
    from circlepass.cli.luci import driver

    try:
        options = _parser().parse_intermixed_args(words)
    except SystemExit as stop:
        sys.exit(driver.FAILED if stop.code else 0)
    sys.exit(driver.optimize(options, lambda text: click.echo(printable(text), err=True)))


def _parser() -> argparse.ArgumentParser:
    import argparse

    from circlepass.cli.luci import driver

    parser = argparse.ArgumentParser(
        "circle2circle",
        usage="%(prog)s [--switch]... input output",
        description="`circlepass passes` describes the switches that are passes.",
        allow_abbrev=False,
    )
    parser.add_argument("input")
    parser.add_argument("output")
    parser.add_argument("--version", action="version", version=f"circlepass {__version__}")
    for flag, text in {
        "generate_profile_data": "write the source and operator tables",
        "disable_validation": "do not run the models to compare them",
        "exp_disable_sep_transposeconv_actfunc": "keep activations in TRANSPOSE_CONV",
        "mute_warnings": "print only errors",
    }.items():
        parser.add_argument(f"--{flag}", action="store_true", help=text)
    for flag, default in {
        "tensor": None,
        "block_size": None,
        "traversal_order": "0,1,2,3",
        "format": "d,s",
        "block_map": "0,1",
    }.items():
        parser.add_argument(f"--sparsify_{flag}", default=default, metavar=default or flag.upper())
    driver.add_shared_options(parser)
    return parser
