"""Slices through the axes that slide: of convolutions, pools, PADs and concatenations."""

from __future__ import annotations

from bisect import bisect_left

from circlepass.ir import DYNAMIC, Node, Value
from circlepass.ops import Sliding, Window, pad_widths
from circlepass.passes.common.views import sliced
from circlepass.passes.slice.parts import Extent, Lookup, Need, Part, SliceStep, only
from circlepass.rewrite import Patch


def _stretch(node: Node, part: Part) -> range | None:
    """The part, if it is one run along an axis of fixed size."""
    size, picks = node.output.dims[part.axis], part.picks
    if not isinstance(picks, tuple) or (part.length, part.inner) != (size, 1):
        return None
    if node.inputs[0].dims[part.axis] == DYNAMIC:
        return None
    return range(picks[0], picks[-1] + 1) if picks[-1] - picks[0] < len(picks) else None


def through_window(node: Node, part: Part, window: Window) -> SliceStep | None:
    if (wanted := _stretch(node, part)) is None:
        return None
    axis, size = part.axis, node.inputs[0].dims[part.axis]
    read = window.reads(wanted, size)
    start, stop = max(0, read.start), min(size, read.stop)
    # SAME pads the stretch too, and the results that see those zeros have to be cut off.
    is_padded = window.pads is None
    if is_padded and (window.stride > 1 or 2 * (stop - start) > size):
        return None

    def build(op: Patch, inputs: list[Value], _: list[Value]) -> list[Value]:
        result = op.clone(node, inputs)
        if result.dims[axis] == len(wanted):
            return [result]
        return [sliced(op, result, axis, wanted[0] - start, len(wanted))]

    return SliceStep(only(node, 0, Part(axis, size, tuple(range(start, stop)))), build)


def through_padding(node: Node, part: Part, window: Window) -> SliceStep | None:
    source, axis, wanted = node.inputs[0], part.axis, _stretch(node, part)
    if wanted is None or source.quantization != node.output.quantization:
        return None
    size, widths = source.dims[axis], pad_widths(node) or []
    read = window.reads(wanted, size)
    if not (inside := tuple(range(max(0, read.start), min(size, read.stop)))):
        return None
    widths[axis] = max(0, -read.start), max(0, read.stop - size)

    def build(op: Patch, inputs: list[Value], _: list[Value]) -> list[Value]:
        is_padded = any(map(any, widths))
        return [op.clone(node, [inputs[0], widths, *inputs[2:]]) if is_padded else inputs[0]]

    return SliceStep(only(node, 0, Part(axis, size, inside)), build)


def through_join(node: Node, part: Part, entry: Sliding) -> SliceStep | None:
    result, whole = node.output, node.output.dims[part.axis]
    if isinstance(part.picks, Lookup) or part.length * part.inner != whole or node.activation:
        return None
    if any(each.quantization != result.quantization for each in node.inputs):
        return None
    places = [pick * part.inner + n for pick in part.picks for n in range(part.inner)]
    needs: list[Need] = []
    for before, after in map(Window.margin, entry.windows.values()):
        own = places[bisect_left(places, before) : bisect_left(places, whole - after)]
        need = Part(part.axis, whole - before - after, tuple(place - before for place in own))
        needs.append(Extent.ALL if need.is_everything else need if own else Extent.NOTHING)

    def build(op: Patch, inputs: list[Value], like: list[Value]) -> list[Value]:
        if len(inputs) == 1 and entry.axis is not None:
            return inputs
        count = {"values_count": len(inputs)} if entry.axis is None else {}
        return op.node(node.op, inputs, node.options | count, like).outputs

    return SliceStep(needs, build)
