"""The command line, one module a command.

A command imports what it needs when it runs, so that `--help` and completion answer at once.
"""

from __future__ import annotations

import gc
import signal
import sys
import threading
import warnings
from functools import partial
from typing import Any

import click

from circlepass import __version__
from circlepass.cli import (
    bench,
    compare,
    convert,
    export,
    extract,
    inspect,
    passes,
    quantize,
    run,
    verify,
)
from circlepass.cli.common import complain, explained
from circlepass.cli.luci import circle2circle, one_optimize
from circlepass.cli.streams import guarded_streams

_ENDINGS = [each for each in signal.Signals if each.name in ("SIGHUP", "SIGQUIT", "SIGTERM")]


def _unwind(number: int, _frame: object) -> None:
    """Leave as on Ctrl-C, so that the child process and temporary files go too."""
    for each in _ENDINGS:  # A terminal that closes hangs up twice.
        signal.signal(each, signal.SIG_IGN)
    sys.exit(128 + number)


class _Commands(click.Group):
    def main(self, *args: Any, **keywords: Any) -> Any:
        with guarded_streams(), warnings.catch_warnings():
            if not sys.warnoptions:  # A library's warning means nothing to a user. -W shows it.
                warnings.simplefilter("ignore")
            try:
                return super().main(*args, **keywords)
            except Exception as error:
                message, status = explained(error)
                complain(message)
                sys.exit(status)

    def invoke(self, ctx: click.Context) -> Any:
        if threading.current_thread() is threading.main_thread():
            for number in _ENDINGS:
                ctx.call_on_close(partial(signal.signal, number, signal.getsignal(number)))
                if signal.getsignal(number) != signal.SIG_IGN:  # As it is under nohup.
                    signal.signal(number, _unwind)
        # A graph is many objects that all stay alive, and the collector would keep walking them.
        ctx.call_on_close(partial(gc.set_threshold, *gc.get_threshold()))
        gc.set_threshold(200_000, 50, 50)
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            complain("interrupted")
            ctx.exit(128 + signal.SIGINT)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    commands=[
        bench.command,
        circle2circle.command,
        compare.command,
        convert.command,
        export.command,
        extract.command,
        inspect.command,
        one_optimize.command,
        passes.command,
        quantize.command,
        run.command,
        verify.command,
    ],
)
@click.version_option(__version__, prog_name="circlepass")
def main() -> None:
    """Optimize .tflite and .circle models, and check that they still compute the same.

    Exit status: 0 done, 1 the outputs differ or a budget is not met, 2 bad input or usage,
    3 a bug in circlepass.
    """
