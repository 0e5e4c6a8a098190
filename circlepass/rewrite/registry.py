"""The one list of passes, from which the command line, the API and the docs take theirs."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from types import ModuleType
from typing import TypeAlias

from circlepass.errors import UsageError
from circlepass.rewrite.plugins import installed_passes
from circlepass.rewrite.rule import ModelPass, Pass, Rule, summary_of
from circlepass.targets.target import Target
from circlepass.wording import suggestion, unknown

PassLike: TypeAlias = str | Pass | Rule | type[Rule]

_PACKAGE = "circlepass.passes"


@cache
def _families() -> dict[str, list[Pass]]:
    families: dict[str, list[Pass]] = {}
    package = importlib.import_module(_PACKAGE)
    for found in pkgutil.walk_packages(package.__path__, f"{_PACKAGE}."):
        module = importlib.import_module(found.name)
        passes = [*getattr(module, "PASSES", ()), *_named_rules(module)]
        families.setdefault(found.name.split(".")[2], []).extend(passes)
    return {name: passes for name, passes in families.items() if passes}


def _named_rules(module: ModuleType) -> Iterator[Pass]:
    for _, kind in inspect.getmembers(module, inspect.isclass):
        is_own = kind.__module__ == module.__name__ and "name" in vars(kind)
        if is_own and issubclass(kind, Rule | ModelPass):
            yield Pass(kind.name, summary_of(kind), kind)


def families() -> dict[str, list[Pass]]:
    """The built-in passes by the folder that holds them."""
    return dict(_families())


def _pipeline() -> tuple[str, ...]:
    return tuple(importlib.import_module(f"{_PACKAGE}.default").PIPELINE)


def builtin_passes() -> dict[str, Pass]:
    """Return the built-in passes, in the order in which their rules are tried."""
    found: dict[str, Pass] = {}
    for each in chain.from_iterable(_families().values()):
        if found.setdefault(each.name, each) is not each:
            raise TypeError(f"two built-in passes are named {each.name}")
    for name in _pipeline() - found.keys():
        raise TypeError(f"in default.py, {unknown('pass', name, found)}")
    return {name: found[name] for name in (*sorted(found.keys() - _pipeline()), *_pipeline())}


def is_default(entry: Pass, target: Target) -> bool:
    if entry.name in importlib.import_module(f"{_PACKAGE}.default").OPTIONAL:
        return entry.name in target.passes
    is_listed = entry.joins_default or entry.decomposes or entry.name in _pipeline()
    return is_listed and not (entry.is_lossy or entry.changes_interface)


def find_pass(wanted: PassLike, known: dict[str, Pass]) -> Pass:
    if isinstance(wanted, Pass):
        return wanted
    if isinstance(wanted, Rule) or (isinstance(wanted, type) and issubclass(wanted, Rule)):
        return Pass.of(wanted)
    if not isinstance(wanted, str):
        raise UsageError(f"a pass is a name or a Pattern class, not {wanted!r}")
    name = wanted.strip().lower().replace("-", "_")
    if wanted not in known and name not in known:
        known = {each.name: each for each in installed_passes()} | known
    if found := known.get(wanted) or known.get(name):
        return found
    hint = suggestion(name, known) or "`circlepass passes` lists them"
    raise UsageError(f"unknown pass {wanted!r}: {hint}")


def select(
    requested: Iterable[PassLike] | None,
    target: Target,
    skip: Iterable[PassLike] = (),
    plugins: Iterable[Pass] = (),
    also: Iterable[PassLike] = (),
) -> list[Pass]:
    """Return the requested passes, or else the default pipeline, with `also` and without `skip`."""
    own = {each.name: each for each in plugins}
    if taken := sorted(own.keys() & builtin_passes().keys()):
        raise UsageError(f"a plugin's pass is named {taken[0]}, as a built-in one is: rename it")
    known = own | builtin_passes()
    chosen = {each: each for each in (find_pass(e, known) for e in (*(requested or ()), *also))}
    for each in known.values():
        if requested is None and is_default(each, target):
            chosen.setdefault(each, each.as_default())
    order = {each: place for place, each in enumerate(known.values())}
    skipped = {find_pass(each, known).name for each in skip}
    ordered = sorted(chosen, key=lambda each: order.get(each, -1))
    return [chosen[each] for each in ordered if each.name not in skipped]
