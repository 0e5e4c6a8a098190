"""MIRROR_PAD as the rows that it repeats, joined to its input."""

from __future__ import annotations

from circlepass.ir import DYNAMIC
from circlepass.passes.common.views import cropped
from circlepass.patterns import Expr, Node, Patch, Value, constant, ops, require
from circlepass.rewrite import Lowering, Numbers

_MAX_ROWS = 4
"""XNNPACK joins this many tensors at once. A wider margin is cut whole, and reversed."""


class MirrorPad(Lowering):
    """Lower MIRROR_PAD to STRIDED_SLICE and CONCATENATION."""

    name = "decompose_mirror_pad"
    numbers = Numbers.EXACT

    def pattern(self, x: Expr, widths: Expr) -> Expr:
        return ops.MIRROR_PAD(x, constant(widths)).named("pad")

    def replacement(self, op: Patch, pad: Node, x: Value, widths: Value) -> Value | None:
        margins, edge = widths.ints or (), 0 if pad.option("mode") else 1
        shape = require(x.shape, "its rank is not known", x)
        if not any(margins) or len(margins) != 2 * len(shape):
            return None
        require(len(shape) <= 4, "it is above rank 4", x)
        for axis in reversed(range(len(shape))):
            before, after = margins[2 * axis : 2 * axis + 2]
            if not before and not after:
                continue
            fits = shape[axis] == DYNAMIC or max(before, after) + edge <= shape[axis]
            require(fits and min(before, after) >= 0, "a margin is wider than the input", widths)
            head = _reversed(op, x, axis, range(edge, edge + before))
            tail = _reversed(op, x, axis, range(-edge - after, -edge))
            x = op.CONCATENATION(*head, x, *tail, axis=axis)
        return x


def _reversed(op: Patch, x: Value, axis: int, rows: range) -> list[Value]:
    """These rows from last to first, as one value or none. Negative ones count from the end."""
    if len(rows) > _MAX_ROWS:
        return [op.REVERSE_V2(cropped(op, x, {axis: (rows.start, rows.stop)}), [axis])]
    pieces = [cropped(op, x, {axis: (row, row + 1)}) for row in reversed(rows)]
    return [op.CONCATENATION(*pieces, axis=axis)] if len(pieces) > 1 else pieces
