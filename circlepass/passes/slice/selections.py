"""The operators that pick places along an axis: slices, pieces and gathers."""

from __future__ import annotations

from dataclasses import dataclass

from circlepass.analysis.failure import require
from circlepass.analysis.slices import read_cut
from circlepass.analysis.views import can_reshape_to
from circlepass.ir import DYNAMIC, Node, Shape, Value
from circlepass.ops import AxisCut, axis_cuts, completed, data
from circlepass.passes.common.views import INEXPRESSIBLE
from circlepass.passes.slice.parts import FIRST, LAST, Lookup, Picks
from circlepass.rewrite import Patch

SLICES = ("SLICE", "STRIDED_SLICE")
CUTS = (*SLICES, "SPLIT", "SPLIT_V", "UNPACK")
SELECTORS = (*CUTS, "GATHER", "GATHER_ND")

_LONGEST = 1 << 20
"""Places are listed one by one, so a longer cut stays where it is."""


@dataclass(frozen=True)
class Selection:
    """`result` holds the `picks` along each of these axes of `source`, in any shape."""

    source: Value
    result: Value
    picks: dict[int, Picks]

    def clamps(self, axis: int) -> bool:
        """Whether it takes nothing from an empty axis, where the others fail."""
        node = self.result.made_by("STRIDED_SLICE")
        cuts = axis_cuts(node) if node else None
        return any(each.axis == axis and each.length == DYNAMIC for each in cuts or ())


def read_selections(node: Node) -> list[Selection] | None:
    """A selection for each result that is read. None if `node` may read anything."""
    source = data(node) if node.op in SELECTORS else None
    if source is None or not source.shape or 0 in source.shape or source in node.inputs[2:]:
        return None
    results = [each for each in node.outputs if each.users or each.is_visible]
    if any(each.shape is None or each.quantization != source.quantization for each in results):
        return None
    found = [Selection(source, each, _picks(node, each, source.shape)) for each in results]
    return found if all(each.picks for each in found) else None


def _picks(node: Node, result: Value, shape: Shape) -> dict[int, Picks]:
    if node.op in SLICES:
        cuts = axis_cuts(node) or ()
        if not all(each.cut for each in cuts):
            return {}
        return {
            each.axis: picks
            for each in cuts
            if each.axis is not None and (picks := _kept(each, shape[each.axis]))
        }
    if node.op.startswith("GATHER"):
        return _gathered(node, shape)
    cut = read_cut(result)
    return {cut.axis: tuple(range(cut.start, cut.stop))} if cut and cut.length <= _LONGEST else {}


def _kept(each: AxisCut, size: int) -> tuple[int, ...]:
    """The places that a cut keeps. There are none where it keeps all, or the size decides."""
    if each.cut is None or each.keeps_all(size) or each.length > _LONGEST:
        return ()
    if size != DYNAMIC:
        kept = range(size)[each.cut]
        return tuple(kept) if len(kept) == each.length else ()
    start, stop = each.cut.start or 0, each.cut.stop
    if each.cut.step not in (None, 1):
        return ()
    if each.length != DYNAMIC and start >= 0:
        return tuple(range(start, start + each.length))
    return FIRST if (start, stop) == (0, 1) else LAST if (start, stop) == (-1, None) else ()


def _gathered(node: Node, shape: Shape) -> dict[int, Picks]:
    """The axes that a gather indexes besides one must have size 1, as a batch of one has."""
    indices, column = node.inputs[1], None
    if not indices.size or indices.size > _LONGEST or indices is node.inputs[0]:
        return {}
    if node.op == "GATHER":
        axis, batch = node.option("axis") % len(shape), node.option("batch_dims")
        if batch < 0 or any(size != 1 for size in shape[:batch]):
            return {}
    else:
        depth = (indices.shape or (0,))[-1]
        longer = [axis for axis, size in enumerate(shape[:depth]) if size != 1]
        if len(longer) != 1:
            return {}
        axis = column = longer[0]
    if (listed := indices.ints) is None:
        return {axis: Lookup(indices, column)}
    picks = listed if column is None else listed[column::depth]
    is_within = min(picks) >= 0 and (shape[axis] == DYNAMIC or max(picks) < shape[axis])
    return {axis: picks} if is_within else {}


def finished(op: Patch, node: Node, picked: Value, axis: int, like: Value) -> Value:
    """The result of `node`, given a source that has been cut along `axis` already."""
    shape, cuts = data(node).dims, axis_cuts(node) or ()
    if any(c.axis not in (None, axis) and not c.keeps_all(shape[c.axis or 0]) for c in cuts):
        return _across(op, node, picked, axis, like)
    keeps_axes = picked.rank == like.rank and all(each.axis is not None for each in cuts)
    if keeps_axes and completed(like.shape, picked.shape) == picked.shape:
        return picked
    if cuts and not can_reshape_to(like.shape):
        return _across(op, node, picked, axis, like)
    if not can_reshape_to(like.shape) and picked.rank == (like.rank or 0) + 1:
        return op.SQUEEZE(picked, squeeze_dims=[axis], like=like)
    require(can_reshape_to(like.shape), INEXPRESSIBLE)
    return op.RESHAPE(picked, like.shape, like=like)


def _across(op: Patch, node: Node, source: Value, axis: int, like: Value) -> Value:
    """The slice `node` of `source`, but of all that it has along `axis`."""
    bounds = [list(each.ints or ()) for each in node.inputs[1:]]
    if node.op == "SLICE":
        bounds[0][axis], bounds[1][axis] = 0, source.dims[axis]
        return op.SLICE(source, *bounds, like=like)
    require(not node.option("ellipsis_mask"), "this slice has an ellipsis", node.output)
    place = [each.axis for each in axis_cuts(node) or ()].index(axis)
    options = dict(node.options)
    if place < len(bounds[0]):
        bounds[0][place], bounds[1][place], bounds[2][place] = 0, 1, 1
        if not node.option("shrink_axis_mask") >> place & 1:
            options["end_mask"] = node.option("end_mask") | 1 << place
    return op.call("STRIDED_SLICE", source, *bounds, like=like, **options)
