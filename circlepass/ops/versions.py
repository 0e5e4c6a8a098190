"""The version that an operator needs, and the first TensorFlow Lite that has that version."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from circlepass.ir.dtypes import DYNAMIC, DType
from circlepass.ir.node import Node
from circlepass.ops.conditions import Condition
from circlepass.ops.entry import OPERATORS, data, entry_of


class _Version(NamedTuple):
    version: int
    runtime: tuple[int, ...]
    condition: Condition


@cache
def _versions(op: str) -> list[_Version]:
    found = []
    for each in filter(None, entry_of(op).versions.split(";")):
        head, *condition = each.split()
        version, _, runtime = head.partition("@")
        release = (*map(int, runtime.split(".")), 0)[:3]
        found.append(_Version(int(version), release, Condition(" ".join(condition))))
    return found


@cache
def _possible(op: str, dtype: DType) -> list[_Version]:
    return [each for each in _versions(op) if not each.condition.excludes(dtype)]


def _fitting(node: Node) -> Iterator[_Version]:
    for each in _possible(node.op, data(node).dtype):
        if each.condition.holds(node):
            yield each
        if not each.condition.text:
            return


def operator_version(node: Node) -> int:
    return next((each.version for each in _fitting(node)), 1)


def understated_versions(nodes: Iterable[Node]) -> dict[tuple[str, int], int]:
    """For each operator and version, the lower stamp that a file puts on all that need it."""
    highest: dict[tuple[str, int], int] = {}
    for node in nodes:
        key = node.op, operator_version(node)
        highest[key] = max(highest.get(key, 1), node.version or key[1])
    return {key: stamp for key, stamp in highest.items() if stamp < key[1]}


@cache
def first_runtime(op: str, version: int) -> tuple[int, ...]:
    """The first release that has this version, or () if TensorFlow Lite lacks the operator."""
    runtimes = {each.version: each.runtime for each in _versions(op)}
    if runtimes and version > max(runtimes):  # Newer than the table, so at least its last release.
        return newest_runtime()
    return runtimes.get(version, ())


def oldest_runtime(node: Node) -> tuple[int, ...]:
    """The first that accepts its stamp, and has a kernel for all that it holds."""
    stamped = () if node.version is None else first_runtime(node.op, node.version)
    return max([stamped, *(each.runtime for each in _fitting(node))])


@cache
def newest_runtime() -> tuple[int, ...]:
    return max(each.runtime for op in OPERATORS for each in _versions(op))


def operators_after(release: tuple[int, ...]) -> frozenset[str]:
    """The operators of which a release, such as (2, 14), has no version at all."""
    firsts = {op: min((each.runtime for each in _versions(op)), default=()) for op in OPERATORS}
    return frozenset(op for op, first in firsts.items() if first[:2] > release)


def has_unknown_version(node: Node) -> bool:
    """Whether its stamp is newer than the table, so that it may mean something else."""
    known = [each.version for each in _versions(node.op)]
    return bool(known) and (node.version or 0) > max(known)


def is_overstated(node: Node) -> bool:
    """Whether its stamp turns away runtimes that have a kernel for all that it holds."""
    if node.version not in {each.version for each in _versions(node.op)}:
        return False  # Nothing is known of what such a version brought.
    if any(value.shape is None for value in node.inputs if value):
        return False
    if node.op == "CONV_2D" and DYNAMIC in node.input(0).dims[-1:]:
        return False  # It may turn out to have groups.
    return oldest_runtime(node) > oldest_runtime(replace(node, version=None))
