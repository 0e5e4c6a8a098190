"""Finds misspelt operators and options in a pass when it is loaded, not when it fails to fire."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Callable, Collection
from contextlib import suppress

from circlepass.formats.spelling import check_spelling


def check_builder_calls(function: Callable[..., object]) -> None:
    """Check the spelling of each `op.NAME(..., option=...)` in a replacement."""
    with suppress(OSError, SyntaxError):  # What was typed at a prompt has no source.
        builder: Collection[str] = [*inspect.signature(function).parameters][:1]
        for call in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
            match call:
                case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr=op)) if (
                    name in builder and op.isupper()
                ):
                    given = [each.arg for each in call.keywords if each.arg]
                    check_spelling(op, [each for each in given if each != "like"])
