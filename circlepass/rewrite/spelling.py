"""Finds misspelt operators and options in a pass when it is loaded, not when it fails to fire."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from circlepass.formats.dialects import DIALECTS
from circlepass.ir import CUSTOM
from circlepass.wording import unknown


def check_spelling(op: str, options: Iterable[str] = ()) -> None:
    if op.startswith(CUSTOM):
        return
    if not any(dialect.has_operator(op) for dialect in DIALECTS.values()):
        known = [name for dialect in DIALECTS.values() for name in dialect.operators]
        raise TypeError(unknown("operator", op, known))
    for option in options:
        if not any(option in dialect.option_names(op) for dialect in DIALECTS.values()):
            known = [name for dialect in DIALECTS.values() for name in dialect.option_names(op)]
            raise TypeError(unknown(f"option of {op} called", option, known))


def check_builder_calls(function: Callable[..., object]) -> None:
    """Each `op.NAME(..., option=...)` in a replacement."""
    with suppress(OSError, SyntaxError):  # What was typed at a prompt has no source.
        builder: Collection[str] = [*inspect.signature(function).parameters][:1]
        for call in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
            match call:
                case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=op)) if (
                    name in builder and op.isupper()
                ):
                    given = [each.arg for each in call.keywords if each.arg]
                    check_spelling(op, [each for each in given if each != "like"])
