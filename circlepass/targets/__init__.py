"""The runtimes that a model can be meant for. Each module here but `target` defines one `TARGET`.

`--help` lists them, so none is imported before it is needed.
"""

from __future__ import annotations

import importlib
import pkgutil
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from circlepass.errors import UsageError

if TYPE_CHECKING:
    from circlepass.ir.model import Format
    from circlepass.targets.target import Target


def target_names() -> list[str]:
    files = [each.name for each in pkgutil.iter_modules(__path__) if not each.ispkg]
    return sorted(name.replace("_", "-") for name in files if name != "target")


def _defined(name: str) -> Target:
    target: Target = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").TARGET
    return target


@cache
def named_target(name: str) -> Target:
    if name not in target_names():
        raise UsageError(f"unknown target {name!r}: choose from {', '.join(target_names())}")
    target = _defined(name)
    # Naming the default target gives up the other runtimes that its files may meet.
    return replace(target, secondary_targets=(), default_for=None) if target.default_for else target


def all_targets() -> list[Target]:
    return [*map(named_target, target_names())]


def find_target(name: str | None, format: Format) -> Target:
    if name is not None:
        return named_target(name)
    return next(each for each in map(_defined, target_names()) if each.default_for == format)
