"""A stretch of a convolution, a pool or a padded tensor comes from a stretch of its input."""

from __future__ import annotations

from circlepass.ir import DYNAMIC, Node, Value
from circlepass.ops import margins, names, windows_of
from circlepass.passes.common.views import sliced
from circlepass.passes.slice.parts import Part, Step, only
from circlepass.rewrite import Patch

WINDOWED = names("AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D MAX_POOL_2D")


def _stretch(node: Node, part: Part) -> range | None:
    """The part, if it is one run along an axis of fixed size."""
    size, picks = (node.output.shape or ())[part.axis], part.picks
    if not isinstance(picks, tuple) or (part.length, part.inner) != (size, 1):
        return None
    if (node.inputs[0].shape or ())[part.axis] == DYNAMIC:
        return None
    return range(picks[0], picks[-1] + 1) if picks[-1] - picks[0] < len(picks) else None


def through_window(node: Node, part: Part) -> Step | None:
    axis, wanted = part.axis, _stretch(node, part)
    if axis not in (1, 2) or wanted is None or margins(node) is None:
        return None
    window, size = windows_of(node)[axis - 1], (node.inputs[0].shape or ())[axis]
    read = window.reads(wanted, size)
    start, stop = max(0, read.start), min(size, read.stop)
    # SAME pads the stretch too, and the results that see those zeros have to be cut off.
    is_padded = window.pads is None
    if is_padded and (window.stride > 1 or 2 * (stop - start) > size):
        return None

    def build(op: Patch, inputs: list[Value], _: list[Value]) -> list[Value]:
        result = op.clone(node, inputs)
        if (result.shape or ())[axis] == len(wanted):
            return [result]
        return [sliced(op, result, axis, wanted[0] - start, len(wanted))]

    return Step(only(node, 0, Part(axis, size, tuple(range(start, stop)))), build)


def through_padding(node: Node, part: Part) -> Step | None:
    source, axis, wanted = node.inputs[0], part.axis, _stretch(node, part)
    widths = list(node.inputs[1].ints or ())
    if wanted is None or not widths or source.quantization != node.output.quantization:
        return None
    size, before = (source.shape or ())[axis], widths[2 * axis]
    start, stop = wanted.start - before, wanted.stop - before
    if not (inside := tuple(range(max(0, start), min(size, stop)))):
        return None
    widths[2 * axis : 2 * axis + 2] = max(0, -start), max(0, stop - size)

    def build(op: Patch, inputs: list[Value], _: list[Value]) -> list[Value]:
        pairs = list(zip(widths[::2], widths[1::2], strict=True))
        return [op.clone(node, [inputs[0], pairs, *inputs[2:]]) if any(widths) else inputs[0]]

    return Step(only(node, 0, Part(axis, size, inside)), build)
