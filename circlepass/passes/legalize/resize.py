"""A long bilinear stretch as two. On a grid that holds the old one, interpolating twice is once."""

from __future__ import annotations

from circlepass.ir import Node, Value
from circlepass.rewrite import Numbers, Pass, Patch, require
from circlepass.rewrite.workaround import Workaround

_FIRST_STEP = 8
"""The longer step comes first, while the image is small."""


class InTwoSteps(Workaround):
    roots = ("RESIZE_BILINEAR",)
    numbers = Numbers.REQUANTIZED

    def lower(self, op: Patch, node: Node) -> Value | None:
        x, sizes = node.inputs[0], node.inputs[1].ints
        if not x.is_quantized or not sizes or min(given := (x.shape or (0,))[1:3], default=0) < 2:
            return None
        ends = int(bool(node.option("align_corners")))
        spans = [(old - ends, new - ends) for old, new in zip(given, sizes, strict=True)]
        if any(new % (_FIRST_STEP * old) or new == _FIRST_STEP * old for old, new in spans):
            return None
        require(not node.option("half_pixel_centers"), "centred pixels lie on no common grid")
        middle = op.clone(node, [x, [old * _FIRST_STEP + ends for old, _ in spans]])
        return op.clone(node, [middle, node.inputs[1]])


PASSES = [
    Pass(
        "decompose_long_resize",
        "Lower an integer RESIZE_BILINEAR by 16, 32 or 64 to two resizes.",
        InTwoSteps,
    )
]
