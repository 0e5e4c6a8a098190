"""Plainer forms of PAD and PADV2."""

from __future__ import annotations

import numpy as np

from circlepass.analysis.axes import permutation
from circlepass.analysis.ranges import lower_bound
from circlepass.ir import DYNAMIC, DType, Node, Padding, Value
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage


class NarrowPaddings(Rule):
    roots = ("PAD", "PADV2")
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        source, paddings, *filler = node.inputs
        wide = paddings.const if paddings.dtype is DType.INT64 else None
        if wide is None or not np.array_equal(wide, narrow := wide.astype(np.int32)):
            return None
        return op.clone(node, [source, narrow, *filler], like=node.output)


class PadV2ToPad(Rule):
    roots = ("PADV2",)
    numbers = Numbers.EXACT

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        return op.PAD(*node.inputs[:2], like=node.output) if _filler(node) == 0 else None


class PadV2BeforePool(Rule):
    """Beside elements that are never negative, a negative filler loses as surely as 0 does."""

    roots = ("MAX_POOL_2D",)
    numbers = Numbers.QUANTIZED

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        chain = [node]
        while (value := chain[-1].inputs[0]).sole_user and (above := value.made_by("TRANSPOSE")):
            chain.append(above)
        pad = value.made_by("PADV2") if value.sole_user else None
        if pad is None or not (_filler(pad) or 0) < 0 or lower_bound(pad.inputs[0]) < 0:
            return None
        if any(each.inputs[0].quantization != each.output.quantization for each in (pad, *chain)):
            return None
        if not _fills_no_window(pad, chain[:0:-1], node):
            return None
        value = op.PAD(*pad.inputs[:2], like=pad.output)
        for each in reversed(chain):
            value = op.clone(each, [value, *each.inputs[1:]], like=each.output)
        return value


def _filler(node: Node) -> float | None:
    """What PADV2 pads with, less what PAD would pad with."""
    value, quantization = node.input(2), node.output.quantization
    if not value:
        return 0
    if quantization is None or value.dtype.is_float:
        return value.scalar
    codes = value.array
    if codes is None or codes.size != 1 or value.quantization != quantization:
        return None
    return float(codes.item() - quantization.zero_point[0]) if quantization.per_tensor else None


def _fills_no_window(pad: Node, transposes: list[Node], pool: Node) -> bool:
    """Whether each window of `pool` holds an element that is no padding."""
    flat, shape = pad.inputs[1].ints, pool.inputs[0].shape
    if flat is None or len(flat) != 8 or not shape:
        return False
    pads = list(zip(flat[::2], flat[1::2], strict=True))
    for axes in map(permutation, transposes):
        if axes is None:
            return False
        pads = [pads[axis] for axis in axes]
    if any((*pads[0], *pads[3])):
        return False
    for axis, name in ((1, "height"), (2, "width")):
        size, (before, after) = shape[axis], pads[axis]
        window, stride = pool.option(f"filter_{name}"), pool.option(f"stride_{name[0]}")
        if pool.option("padding") == Padding.SAME:
            # The pool's own border moves the outer windows further from the real elements.
            border = window - 1 if size == DYNAMIC else max(0, window - (size % stride or stride))
            before, after = before + border // 2, after + border - border // 2
        if max(before, after) >= window or size == sum(pads[axis]):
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
    ),
]
