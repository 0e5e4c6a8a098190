"""The runtimes that a model can be meant for. `define_target` is the public way to add one.

`--help` lists the targets, so none is imported before it is needed.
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

__all__ = ["define_target"]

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
_DEFAULTS = {"tflite": "litert", "circle": "onert"}


def define_target(
    name: str, runs: str, *, limits: str = "", miscompiles: str = "", slow: str = ""
) -> Target:
    """A target of your own, from the tables that docs/targets.md describes."""
    from circlepass.targets.own import own_target

    return own_target(name, runs, limits, miscompiles, slow)


def target_names() -> list[str]:
    return list(_MODULES)


def _defined(name: str) -> Target:
    target: Target = importlib.import_module(f"{__name__}.{_MODULES[name]}").TARGET
    return target


@cache
def named_target(name: str) -> Target:
    if name not in _MODULES:
        raise UsageError(
            f"unknown target {name!r}: choose from {', '.join(_MODULES)}, or name a .py file"
        )
    target = _defined(name)
    # Naming the default target gives up the other runtimes that its files may meet.
    return replace(target, secondary_targets=(), default_for=None) if target.default_for else target


def all_targets() -> list[Target]:
    return [*map(named_target, target_names())]


def find_target(name: str | None, format: Format) -> Target:
    """`name` is that of a built-in target or of a .py file, or None for the format's default."""
    if name is None:
        return _defined(_DEFAULTS[format])
    if name.lower().endswith(".py"):
        from circlepass.targets.own import target_in_file

        return target_in_file(name)
    return named_target(name.strip().lower())
