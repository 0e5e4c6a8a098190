"""Plainer forms of PAD and PADV2."""

from __future__ import annotations

import numpy as np

from circlepass.graph import DYNAMIC, Activation, DType, Node, Padding, Value
from circlepass.graph.operators import names
from circlepass.passes.layout.views import permutation
from circlepass.rewrite import Numbers, Pass, Patch, Rule, Stage

_RECTIFIERS = names("RELU RELU6 RELU_0_TO_1")
_CLAMPING = names(
    "ADD AVERAGE_POOL_2D CONV_2D DEPTHWISE_CONV_2D DIV FULLY_CONNECTED MAX_POOL_2D MUL SUB"
)
"""Their fused activation is a clamp of the result in every runtime."""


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
        source, paddings = node.inputs[:2]
        filler = _filler(node)
        if filler is None or not filler <= 0:
            return None
        if filler < 0 and not (_is_rectified(source) and _never_wins_a_pool(node)):
            return None
        return op.PAD(source, paddings, like=node.output)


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


def _is_rectified(value: Value) -> bool:
    while (node := value.made_by("TRANSPOSE")) and node.inputs[
        0
    ].quantization == value.quantization:
        value = node.inputs[0]
    layer = value.made_by(*_CLAMPING)
    is_clamped = layer is not None and layer.activation in (Activation.RELU, Activation.RELU6)
    return is_clamped or value.made_by(*_RECTIFIERS) is not None


def _never_wins_a_pool(node: Node) -> bool:
    """Whether only a MAX_POOL_2D sees the padding, and never in a window without real elements."""
    flat, value = node.inputs[1].ints, node.output
    if flat is None or len(flat) != 8:
        return False
    pads = list(zip(flat[::2], flat[1::2], strict=True))
    while (user := value.sole_user) and (axes := permutation(user)):
        pads, value = [pads[axis] for axis in axes], user.output
    if user is None or user.op != "MAX_POOL_2D" or not value.shape or any((*pads[0], *pads[3])):
        return False
    for axis, name in ((1, "height"), (2, "width")):
        size, (before, after) = value.shape[axis], pads[axis]
        window, stride = user.option(f"filter_{name}"), user.option(f"stride_{name[0]}")
        if user.option("padding") == Padding.SAME:
            # The pool's own border moves the outer windows further from the real elements.
            border = window - 1 if size == DYNAMIC else max(0, window - (size % stride or stride))
            before, after = before + border // 2, after + border - border // 2
        if max(before, after) >= window or size == sum(pads[axis]):
            return False
    return True


PASSES = [
    Pass(
        "narrow_paddings",
        "Stores the constant int64 paddings of PAD and PADV2 as int32.",
        NarrowPaddings,
        default=False,
    ),
    Pass(
        "substitute_padv2_to_pad",
        "Turns PADV2 into PAD where it pads with 0, or where a max pool hides the change.",
        PadV2ToPad,
    ),
]
