"""Targets that users describe themselves."""

from __future__ import annotations

import runpy
from collections.abc import Collection, Iterable

from circlepass.errors import CirclepassError, UsageError
from circlepass.formats.spelling import check_spelling
from circlepass.ir import CUSTOM, FLEX
from circlepass.targets.cost_model import CostModel
from circlepass.targets.litert.kernels import CPU_KERNELS
from circlepass.targets.tables import Faults, Slowdowns, Types
from circlepass.targets.target import InputSizes, Target


def own_target(name: str, runs: str, limits: str, miscompiles: str, slow: str) -> Target:
    try:
        return Target(
            name,
            Types(runs),
            limits=Faults(limits),
            miscompiles=Faults(miscompiles),
            cost=CostModel(slowdowns=Slowdowns(slow)),
            input_sizes=InputSizes.FIXED,
            passes=("correct_stored_sizes",),
            verified_in=(CPU_KERNELS,),
        )
    except (TypeError, ValueError) as error:
        raise UsageError(f"target {name} is not well defined: {error}") from None


def target_in_file(path: str) -> Target:
    try:
        target = runpy.run_path(path).get("TARGET")
    except Exception as error:
        kind = "" if isinstance(error, CirclepassError) else f"{type(error).__name__}: "
        raise UsageError(f"cannot load target {path}: {kind}{error}") from error
    if not isinstance(target, Target):
        raise UsageError(f"{path} does not set TARGET = define_target(...)")
    return target


def avoided_operators(names: Iterable[str], present: Collection[str]) -> frozenset[str]:
    """The operators that a user means by `names`. `present` holds those of the model."""
    customs = {op.removeprefix(CUSTOM).lower(): op for op in present if op.startswith(CUSTOM)}
    found = set()
    for name in names:
        if not isinstance(name, str):
            raise UsageError(f"an operator to avoid is given by its name, not as {name!r}")
        name = name.strip()
        builtin = name.upper().replace("-", "_")
        if name.startswith(CUSTOM) or (CUSTOM + name).startswith(FLEX):
            found.add(CUSTOM + name.removeprefix(CUSTOM))
        elif name.lower() in customs:
            found.add(customs[name.lower()])
        else:
            try:
                check_spelling(builtin)
            except TypeError as error:
                raise UsageError(f"cannot avoid {name}: {error}") from None
            found.add(builtin)
    return frozenset(found)
