"""What the commands share: options, standard streams, errors and progress."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from circlepass.errors import CirclepassError, MismatchError, UsageError
from circlepass.wording import printable

if TYPE_CHECKING:
    from rich.console import RenderableType

    from circlepass.formats import Packed
    from circlepass.rewrite import Pass

STREAM = "-"
FILE = click.Path(allow_dash=True, readable=False)
"""Only for completion: the reader says what is wrong with a path."""


def completing(words: Callable[[], Iterable[str]]) -> Callable[[object, object, str], list[str]]:
    return lambda _context, _parameter, start: [w for w in words() if w.startswith(start)]


def pass_names() -> list[str]:
    from circlepass.rewrite.registry import builtin_passes

    return sorted(builtin_passes())


inputs_option = click.option(
    "--inputs",
    type=FILE,
    metavar="F.npz|FOLDER",
    help="Real samples: one or a stack in an .npz, or a folder of .npz or .npy files.",
)
runtime_option = click.option(
    "--runtime",
    type=click.Choice(
        ["litert", "tensorflow", "onert", "gpu", "gpu-float16", "micro"], case_sensitive=False
    ),
    help="Where to check.  [default: litert, and the target's own runtime]",
)
input_type_option, output_type_option = (
    click.option(
        f"--{role}-type",
        type=click.Choice(["int8", "uint8"], case_sensitive=False),
        help=f"Give the quantized model {role}s of this type.",
    )
    for role in ("input", "output")
)
strict_option = click.option(
    "--strict", is_flag=True, help="Exit with 1 on a warning, or unless all is verified."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
plugin_option = click.option(
    "--plugin", "plugins", multiple=True, type=FILE, metavar="FILE.py", help="Add a file's passes."
)


def plugin_passes(paths: Iterable[str]) -> list[Pass]:
    from circlepass.rewrite.plugins import passes_in_file

    return [each for path in paths for each in passes_in_file(Path(path))]


def source_of(argument: str) -> bytes | str:
    if argument != STREAM:
        return argument
    if sys.stdin is None or sys.stdin.isatty():
        state = "closed" if sys.stdin is None else "a terminal"
        raise UsageError(f"standard input is {state}: pipe a model in, or name a file")
    return sys.stdin.buffer.read()


def is_stream(output: str | None) -> bool:
    from circlepass.formats.files import is_standard_output

    return output == STREAM or (output is not None and is_standard_output(Path(output)))


def deliver(packed: Packed, output: str) -> None:
    from circlepass.formats import write_file

    if not is_stream(output):
        write_file(Path(output), packed.chunks())
        return
    if sys.stdout.isatty():
        raise UsageError("standard output is a terminal: redirect it, or name a file")
    for chunk in packed.chunks():
        sys.stdout.buffer.write(chunk)


def say(parts: Iterable[RenderableType], to_stderr: bool = False) -> None:
    from rich.console import Console

    from circlepass.report.text import show

    stream = sys.stderr if to_stderr else sys.stdout
    show(Console(stderr=to_stderr, width=None if stream.isatty() else 200), parts)


def say_json(document: object) -> None:
    import json

    click.echo(json.dumps(document, indent=2))


def complain(error: object, prefix: str = "circlepass") -> None:
    click.echo(f"{prefix}: {printable(str(error))}", err=True)


def explained(error: Exception) -> tuple[str, int]:
    """The line that tells of `error`, and the exit status that goes with it."""
    if isinstance(error, CirclepassError):
        return str(error), 1 if isinstance(error, MismatchError) else 2
    if isinstance(error, MemoryError):
        return "there is not enough memory for this model", 2
    frame = traceback.extract_tb(error.__traceback__)[-1]
    cause = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    return f"internal error, please report it: {cause}: {error}", 3


@contextmanager
def progress(first: str) -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal, and nothing in a pipe."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as display:
        task = display.add_task(first)
        yield lambda text: display.update(task, description=text)
