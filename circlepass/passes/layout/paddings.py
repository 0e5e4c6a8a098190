"""Plainer forms of PAD and PADV2."""

import numpy as np

from circlepass.analysis.axes import permutation, permuted
from circlepass.analysis.ranges import lower_bound
from circlepass.ir import DYNAMIC
from circlepass.ops import pad_widths, windows_of
from circlepass.passes.common.route import Route
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, constant, ops, require
from circlepass.rewrite import Numbers, Pass, Rule, Stage


class NarrowPaddings(Pattern):
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED

    def pattern(self, x: Expr, paddings: Expr) -> Expr:
        return ops("PAD", "PADV2")(x, constant(paddings).where(dtype="int64"), ...).named("pad")

    def replacement(self, op: Patch, x: Value, paddings: Value, pad: Node) -> Value:
        wide = np.asarray(paddings.const)
        require(np.array_equal(wide, narrow := wide.astype(np.int32)), "a padding is beyond int32")
        return op.clone(pad, [x, narrow, *pad.inputs[2:]], like=pad.output)


class PadV2ToPad(Pattern):
    stage = Stage.SIMPLIFY
    numbers = Numbers.EXACT

    def pattern(self, x: Expr, paddings: Expr) -> Expr:
        return ops.PADV2(x, paddings, ...).named("pad")

    def replacement(self, op: Patch, x: Value, paddings: Value, pad: Node) -> Value | None:
        return op.PAD(x, paddings, like=pad.output) if _filler(pad) == 0 else None


class PadV2BeforePool(Rule):
    """Beside elements that are never negative, a negative filler loses as surely as 0 does."""

    roots = ("MAX_POOL_2D",)
    is_speculative = True
    numbers = Numbers.QUANTIZED

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        route = Route.of_moves(node.inputs[0])
        pad = route.start.made_by("PADV2") if route else None
        if route is None or pad is None or not (_filler(pad) or 0) < 0:
            return None
        require(lower_bound(pad.inputs[0]) >= 0, "what is padded may be negative", pad.inputs[0])
        scales = {each.quantization for each in (pad.inputs[0], *route.values, node.output)}
        require(len(scales) == 1, "the quantization changes on the way")
        require(_fills_no_window(pad, route.moves, node), "a window may hold nothing but padding")
        padded = op.PAD(*pad.inputs[:2], like=pad.output)
        return op.clone(node, [route.followed(op, padded)], like=node.output)


def _filler(node: Node) -> float | None:
    """What PADV2 pads with, less what PAD would pad with."""
    value, quantization = node.input(2), node.output.quantization
    if not value:
        return 0
    if quantization is None or value.dtype.is_float:
        return value.scalar
    stored = value.array
    if stored is None or stored.size != 1 or value.quantization != quantization:
        return None
    return float(stored.item() - quantization.zero_point[0]) if quantization.per_tensor else None


def _fills_no_window(pad: Node, moves: list[Node], pool: Node) -> bool:
    """Whether each window of `pool` holds an element that is no padding."""
    pads, shape = tuple(pad_widths(pad) or ()), pool.inputs[0].shape
    if len(pads) != 4 or not shape:
        return False
    for axes in map(permutation, moves):
        if axes is None:
            return False
        pads = permuted(pads, axes)
    if any((*pads[0], *pads[3])):
        return False
    for window, size, added in zip(windows_of(pool), shape[1:3], pads[1:3], strict=True):
        # The pool's own border moves the outer windows further from the real elements.
        border = window.margin() if size == DYNAMIC else window.margin(size)
        if np.add(added, border).max() >= window.taps or size == sum(added):
            return False
    return True


PASSES = [
    Pass(
        "narrow_paddings",
        "Store the constant int64 paddings of PAD and PADV2 as int32.",
        NarrowPaddings,
    ),
    Pass(
        "substitute_padv2_to_pad",
        "Turn PADV2 into PAD where it pads with 0, or where a max pool hides the change.",
        PadV2ToPad,
        PadV2BeforePool,
        PadV2BeforePool().at_any_cost(),
    ),
]
