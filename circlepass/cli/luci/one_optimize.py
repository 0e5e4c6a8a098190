"""circlepass one-optimize"""

from __future__ import annotations

import sys
from contextlib import suppress
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING

import click

from circlepass import __version__
from circlepass.cli.common import complain, is_stream
from circlepass.cli.luci.circle2circle import UNPARSED
from circlepass.errors import UsageError
from circlepass.wording import printable

if TYPE_CHECKING:
    import argparse

_NAME = "one-optimize"


@click.command(_NAME, context_settings=UNPARSED)
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
def command(words: tuple[str, ...]) -> None:
    """Stand in for ONE's one-optimize, with its .cfg files."""
    from circlepass.cli.luci import config, driver

    parser = _parser()
    options = parser.parse_args(words)
    try:
        layers = {}
        if options.config:
            layers[options.config] = config.read_section(Path(expanduser(options.config)), _NAME)
        if options.O:
            layers[f"group O{options.O}"] = config.group(options.O, _NAME)
    except UsageError as error:
        complain(error, _NAME)
        sys.exit(driver.FAILED)
    known = {key: item for key, item in vars(options).items() if key not in ("config", "O")}
    for origin, layer in layers.items():
        if unknown := [key for key in layer if key not in known]:
            parser.error(printable(f"{origin} has the unknown key {unknown[0]!r}"))
    vars(options).update(config.merged(known, list(layers.values())))
    if missing := [f"--{key}" for key in ("input_path", "output_path") if not vars(options)[key]]:
        parser.error(f"the following arguments are required: {', '.join(missing)}")
    options.input, options.output = expanduser(options.input_path), expanduser(options.output_path)
    switches = [f"--{key}" for key, item in sorted(vars(options).items()) if item is True]
    lines = [printable(" ".join(["circle2circle", *switches, options.input, options.output]))]

    def log(text: str) -> None:
        lines.append(printable(text))
        complain(text, "circle2circle")

    status = driver.optimize(options, log)
    if not is_stream(options.output):
        with suppress(OSError):  # Where the log cannot go, the model could not, and that is told.
            Path(f"{options.output}.log").write_text("\n".join(lines) + "\n", encoding="utf-8")
    sys.exit(status)


def _parser() -> argparse.ArgumentParser:
    import argparse

    from circlepass.cli.luci import driver

    parser = argparse.ArgumentParser(
        _NAME,
        usage="%(prog)s [-C FILE.cfg] [-O1] [--switch]... [-i IN] [-o OUT]",
        description="`circlepass passes` describes the switches that are passes.",
    )
    parser.add_argument("-v", "--version", action="version", version=f"circlepass {__version__}")
    parser.add_argument("-i", "--input_path", metavar="IN")
    parser.add_argument("-o", "--output_path", metavar="OUT")
    parser.add_argument("-C", "--config", metavar="FILE.cfg")
    parser.add_argument("-S", "--section", help=argparse.SUPPRESS)
    parser.add_argument("-O", help=argparse.SUPPRESS)
    parser.add_argument("--O1", dest="O", action="store_const", const="1", help="luci's O1 group")
    parser.add_argument("-p", "--generate_profile_data", action="store_true")
    driver.add_shared_options(parser)
    return parser
