"""The one list of passes, from which the command line, the API and the docs take theirs."""

from __future__ import annotations

import difflib
import importlib
import pkgutil
from collections.abc import Iterable
from functools import cache
from typing import TypeAlias

from circlepass.errors import UsageError
from circlepass.rewrite.plugins import installed_passes
from circlepass.rewrite.rule import Pass, Rule

PassLike: TypeAlias = str | Pass | Rule | type[Rule]

_PACKAGE = "circlepass.passes"


@cache
def _families() -> dict[str, list[Pass]]:
    families: dict[str, list[Pass]] = {}
    package = importlib.import_module(_PACKAGE)
    for found in pkgutil.walk_packages(package.__path__, f"{_PACKAGE}."):
        passes = getattr(importlib.import_module(found.name), "PASSES", ())
        families.setdefault(found.name.split(".")[2], []).extend(passes)
    return {name: passes for name, passes in families.items() if passes}


def families() -> dict[str, list[Pass]]:
    """The built-in passes by the folder that holds them. Within a stage, rules go in this order."""
    return dict(_families())


def builtin_passes() -> dict[str, Pass]:
    return {each.name: each for family in _families().values() for each in family}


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
    similar = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean {similar[0]}?" if similar else "`circlepass passes` lists them"
    raise UsageError(f"unknown pass {wanted!r}: {hint}")


def select(
    named: Iterable[PassLike] | None,
    target: str,
    skip: Iterable[PassLike] = (),
    plugins: Iterable[Pass] = (),
) -> list[Pass]:
    """The named passes, or else the target's default pipeline; in either case without `skip`."""
    known = {each.name: each for each in plugins}
    if taken := sorted(known.keys() & builtin_passes().keys()):
        raise UsageError(f"a plugin's pass is named {taken[0]}, as a built-in one is: rename it")
    known |= builtin_passes()
    if named is None:
        chosen = [each.as_default() for each in known.values() if each.is_default(target)]
    else:
        order = {each: place for place, each in enumerate(known.values())}
        found = dict.fromkeys(find_pass(each, known) for each in named)
        chosen = sorted(found, key=lambda each: order.get(each, -1))
    skipped = {find_pass(each, known).name for each in skip}
    return [each for each in chosen if each.name not in skipped]
