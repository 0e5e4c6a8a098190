"""The runtimes that a model can be meant for.

`--help` lists them, so none is imported before it is needed.
"""

from __future__ import annotations

import importlib
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from circlepass.errors import UsageError

if TYPE_CHECKING:
    from circlepass.ir.model import Format
    from circlepass.targets.target import Target


_MODULES = {
    "ethos-u55": "ethos.u55",
    "ethos-u65": "ethos.u65",
    "ethos-u85": "ethos.u85",
    "gpu": "gpu.phone",
    "litert": "litert.cpu",
    "micro": "micro.kernels",
    "onert": "onert.kernels",
}
"""Each of these defines one `TARGET`."""


def target_names() -> list[str]:
    return list(_MODULES)


def _defined(name: str) -> Target:
    target: Target = importlib.import_module(f"{__name__}.{_MODULES[name]}").TARGET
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
