"""Keeps a rewrite from costing a model its range or its digits where it runs in float16."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from circlepass.analysis.failure import require
from circlepass.analysis.magnitudes import (
    chain_above,
    is_computed_float,
    largest_finite,
    magnitudes,
)
from circlepass.ir import Array, DType, Node, Value
from circlepass.ir.model import execution_order
from circlepass.ops import LAYERS, MOVEMENT, names
from circlepass.rewrite.region import Region
from circlepass.rewrite.rule import Rule, Stage
from circlepass.targets.target import Target

LARGEST = float(np.finfo(np.float16).max)

_SIZES = 2.0 ** np.arange(-7, 16, 0.25)
"""The sizes of a region's sources at which the old and the new nodes are compared."""
_SMALL = 1 / 16
_SLACK = 2
"""Sizes are estimates, so only a larger ratio than this counts."""
_COPIES = MOVEMENT | names("SELECT SELECT_V2")
_FACTORS = LAYERS | names("DIV MUL")
_LINEAR = MOVEMENT | names("ADD AVERAGE_POOL_2D MEAN NEG SUB SUM")


def may_run_in_float16(target: Target) -> bool:
    return any(each.precision is DType.FLOAT16 for each in (target, *target.secondary_targets))


def check_float16(region: Region, rule: Rule, is_requested: bool) -> None:
    """Raise a MatchFailure if the patch is likely to be worse in float16, and is not needed."""
    target = region.patch.context.target
    is_float16 = target.precision is DType.FLOAT16
    if rule.lossy or not (is_float16 if is_requested else may_run_in_float16(target)):
        return
    is_needed = rule.stage is Stage.LEGALIZE and target.fault(region.patch.root)
    if is_needed or any(map(target.unsupported, region.wiring.removed)):
        return
    if all(node.op in MOVEMENT for node in region.new_nodes):
        return
    result = region.patch.root.output
    adds_infinity = _exceeds(_new_constants(region)) and not _exceeds(_constants(region.nodes))
    require(not adds_infinity, "a new constant would be infinite in float16", result)
    overflows = _overflows_sooner(region, tries_small=is_float16)
    require(not overflows, "a new step could overflow float16 where no old one does", result)
    if is_float16:
        sources = dict.fromkeys(_sources(region), np.ones(1))
        before = _largest_early_shift(execution_order(region.nodes), sources)
        is_kept = before <= _SLACK * max(1, _largest_early_shift(region.new_nodes, sources))
        require(is_kept, "a shift would cancel after a product, and lose digits in float16", result)


def _constants(nodes: Iterable[Node]) -> list[Value]:
    return [v for node in nodes for v in node.inputs if v.is_const and v.dtype is DType.FLOAT32]


def _new_constants(region: Region) -> list[Value]:
    made = (each for each in _constants(region.new_nodes) if not each.users)
    return [each for each in made if each.buffer is not None and each.buffer.backing is None]


def _exceeds(constants: Iterable[Value]) -> bool:
    return any(largest_finite(np.asarray(each.const)) > LARGEST for each in constants)


def _sources(region: Region) -> list[Value]:
    nodes = {**region.nodes, **dict.fromkeys(region.new_nodes)}
    read = dict.fromkeys(each for node in nodes for each in node.inputs)
    return [each for each in read if is_computed_float(each) and each.producer not in nodes]


def _new_steps(region: Region) -> list[Value]:
    """The new values that are neither results nor copies, and so may be of any size."""
    known = set(region.patch.replacements.values())
    for node in reversed(region.new_nodes):
        if node.op in MOVEMENT and not known.isdisjoint(node.outputs):
            known.update(node.inputs)
    made = (each for node in region.new_nodes if node.op not in _COPIES for each in node.outputs)
    return [each for each in made if is_computed_float(each) and each not in known]


def _overflows_sooner(region: Region, tries_small: bool) -> bool:
    """The sources grow together. With `tries_small`, each in turn also stays small meanwhile."""
    if not (steps := _new_steps(region)):
        return False
    chains = [*map(chain_above, _sources(region))]
    old = execution_order({**{n: None for _, chain in chains for n in chain}, **region.nodes})
    starts = [*dict.fromkeys(start for start, _ in chains if start.producer not in old)]
    cases = np.arange(-1, len(starts) * tries_small)[:, None]
    given = {v: np.where(cases == place, _SMALL, _SIZES) for place, v in enumerate(starts)}
    before = magnitudes(old, given)
    after = magnitudes(region.new_nodes, before)
    was, now = _peak(before.values()), _peak(after[each] for each in steps)
    return bool(((now > LARGEST) & (_SLACK * was < LARGEST)).any())


def _peak(sizes: Iterable[Array]) -> Array:
    return np.asarray(np.max(np.broadcast_arrays(0, *sizes), 0))


def _largest_early_shift(nodes: Collection[Node], sources: Mapping[Value, Array]) -> float:
    """The largest constant that is added ahead of a product, over the size of what it is added to.

    Such a shift may take an offset away exactly. After the product it leaves that one's rounding.
    """
    sizes, shifts, largest = magnitudes(nodes, sources), dict[Value, float](), 0.0
    for node in nodes:
        shift = max((shifts.get(each, 0.0) for each in node.inputs), default=0.0)
        if node.op in _FACTORS:
            largest, shift = max(largest, shift), 0.0
        if node.activation or node.op not in _FACTORS | _LINEAR or node.output not in sizes:
            continue
        if node.op in LAYERS:
            terms, shifted = node.inputs[2:], node.output
        else:
            terms = node.inputs if node.op in ("ADD", "SUB") else []
            shifted = next((each for each in terms if each in sizes), node.output)
        for term in (each for each in terms if each.is_const):
            size = max(float(sizes[shifted].max()), 1)
            shift = max(shift, largest_finite(np.asarray(term.const)) / size)
        shifts |= dict.fromkeys(node.outputs, shift)
    return largest
