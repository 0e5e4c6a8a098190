"""Moves slices and gathers up, so that what they drop is never computed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from circlepass.ir import DYNAMIC, Node, Value
from circlepass.ir.constants import is_unpacked, packed_form
from circlepass.ops import LAYERS, ShapeError, completed, data
from circlepass.passes.common.views import passed_on
from circlepass.passes.slice.parts import Part, is_dynamic, sizes_of, together
from circlepass.passes.slice.plan import Narrowed, Planned, plan
from circlepass.passes.slice.selections import SELECTORS, Selection, finished, read_selections
from circlepass.passes.slice.taking import require_own_weights
from circlepass.rewrite import MatchFailure, Numbers, Patch, Rule, Stage
from circlepass.rewrite.patch import Context
from circlepass.rewrite.rule import as_miss

_MAX_PIECES = 4


class _Share(NamedTuple):
    """Readers of one tensor, and the operators that compute their part of it."""

    readers: list[Selection]
    part: Part
    planned: list[Planned]


class ComputeOnlyWhatIsRead(Rule):
    """Compute only the tokens, rows or channels that slices and gathers keep."""

    name = "compute_only_what_is_read"
    roots = SELECTORS
    stage = Stage.NARROW
    numbers = Numbers.QUANTIZED
    is_speculative = shares = True

    def patches(self, context: Context, node: Node) -> Iterator[Patch | MatchFailure]:
        source = data(node)
        if source.producer is None or source.is_visible or is_unpacked(source):
            return
        # One reader speaks for all.
        if node is not next(iter(source.users)) or not (readers := _readers(source)):
            return
        for part in _parts(context, readers):
            planned = plan(context, source, part)
            # Where the guards refuse a plan, they may accept its lower half.
            while planned:
                yield _patch(Patch(context, node), [_Share(readers, part, planned)])
                planned = planned[: len(planned) // 2]
        if shares := _pieces(context, readers):
            yield _patch(Patch(context, node), shares)


def _readers(source: Value) -> list[Selection]:
    """What the users of `source` select. The list is empty unless they all are selections."""
    found: list[Selection] = []
    for user in source.users:
        if (selections := read_selections(user)) is None or data(user) is not source:
            return []
        found += selections
    return found


def _parts(context: Context, readers: list[Selection]) -> list[Part]:
    """The part that `readers` need along each axis that they cut. The smallest comes first."""
    source = readers[0].source
    sizes, declared = sizes_of(context, source), source.declared_shape or ()
    found = []
    for axis in readers[0].picks:
        may_be_empty = declared[axis] == DYNAMIC and any(each.clamps(axis) for each in readers)
        if all(axis in each.picks for each in readers) and not may_be_empty:
            need = together(Part(axis, sizes[axis], each.picks[axis]) for each in readers)
            if isinstance(need, Part) and len(need.picks) != declared[axis]:
                found.append(need)
    return sorted(found, key=lambda part: len(part.picks) / part.length)


def _pieces(context: Context, readers: list[Selection]) -> list[_Share]:
    """A layer for each reader, as for queries, keys and values, if one of them then needs less."""
    if not 1 < len(readers) <= _MAX_PIECES or not any(_is_cut_again(context, r) for r in readers):
        return []
    source = readers[0].source
    for axis, size in enumerate(sizes_of(context, source)):
        listed = [picks for each in readers if isinstance(picks := each.picks.get(axis), tuple)]
        are_apart = len(set().union(*listed)) == sum(map(len, listed))
        if len(listed) == len(readers) and are_apart and not is_dynamic(size):
            parts = [Part(axis, size, tuple(sorted(picks))) for picks in listed]
            pairs = zip(readers, parts, strict=True)
            shares = [_Share([each], part, plan(context, source, part)) for each, part in pairs]
            if all(any(map(_cuts_weights, each.planned)) for each in shares):
                return shares
    return []


def _is_cut_again(context: Context, piece: Selection) -> bool:
    readers = [] if piece.result.is_visible else _readers(piece.result)
    return len(_parts(context, [piece])) > 1 or bool(readers and _parts(context, readers))


def _cuts_weights(planned: Planned) -> bool:
    node, _, step = planned
    return node.op in LAYERS and step is not None and isinstance(step.needs[1], Part)


def _patch(op: Patch, shares: list[_Share]) -> Patch | MatchFailure:
    try:
        for share in shares:
            _replace(op, *share)
        planned = [each for share in shares for each in share.planned]
        require_own_weights(op.context, _copied_weights(planned))
    except (MatchFailure, ShapeError) as error:
        return as_miss(error)
    return op


def _replace(op: Patch, readers: list[Selection], part: Part, planned: list[Planned]) -> None:
    narrowed = Narrowed(op, planned, most_slices=len(readers))
    for each in readers:
        old, node = each.result, each.result.producer
        assert node is not None
        op.stop_at(*(value for value in node.inputs if value is not each.source))
        picked = narrowed.part_of(each.source, Part(part.axis, part.length, each.picks[part.axis]))
        new = finished(op, node, picked, part.axis, old)
        if new.producer in op.nodes and completed(old.shape, new.shape) == new.shape:
            new.shape = old.shape  # A slice that clamps its bounds left a size open.
        op.replace(old, passed_on(op, new, old))


def _copied_weights(planned: Sequence[Planned]) -> Iterator[tuple[Value, int]]:
    for node, _, step in planned:
        for value, need in zip(node.inputs, step.needs if step else (), strict=False):
            if isinstance(need, Part) and (stored := packed_form(value).buffer):
                yield value, len(stored) * len(need.picks) // need.length
