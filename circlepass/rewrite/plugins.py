"""Users' own passes, from a file or from installed packages."""

from __future__ import annotations

import runpy
from collections.abc import Iterable
from pathlib import Path

from circlepass.errors import UsageError
from circlepass.rewrite.pattern import Pattern
from circlepass.rewrite.rule import Pass

ENTRY_POINT_GROUP = "circlepass.passes"

_MODULE_NAME = "circlepass_plugin"


def passes_in_file(path: Path) -> list[Pass]:
    """Each Pattern class that the file defines."""
    try:
        members = runpy.run_path(str(path), run_name=_MODULE_NAME).values()
    except Exception as error:
        raise UsageError(f"cannot load plugin {path}: {type(error).__name__}: {error}") from error
    passes = _passes_among(m for m in members if getattr(m, "__module__", None) == _MODULE_NAME)
    if not passes:
        raise UsageError(f"plugin {path} defines no Pattern class with a pattern and a replacement")
    for each in passes:
        each.joins_default = True
    return passes


def installed_passes() -> list[Pass]:
    """The Pattern classes that entry points name. Each pass goes by its entry point's name."""
    from importlib.metadata import entry_points  # Slow to import, and seldom needed.

    passes = []
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            (found,) = _passes_among([entry.load()])
        except Exception as error:
            raise UsageError(
                f"entry point {entry.value} gives no Pattern class: {error}"
            ) from error
        passes.append(Pass(entry.name, found.summary, *found.steps))
    return passes


def _passes_among(members: Iterable[object]) -> list[Pass]:
    return [
        Pass.of(member)
        for member in members
        if isinstance(member, type)
        and issubclass(member, Pattern)
        and hasattr(member, "pattern")
        and hasattr(member, "replacement")
    ]
