"""A PAD becomes the SAME padding of the convolution that reads it."""

from dataclasses import replace

from circlepass.ir import Node, Padding, Value
from circlepass.ops import CONVOLUTIONS, windows_of
from circlepass.passes.fuse.layers.windows import (
    as_image,
    before_views,
    spatial_axes,
    spatial_margins,
)
from circlepass.rewrite import Numbers, Patch, Rule, require


class FusePad(Rule):
    """Drop a PAD before a convolution whose SAME padding adds the same zeros."""

    name = "fuse_pad_with_conv"
    roots = CONVOLUTIONS
    numbers = Numbers.QUANTIZED
    shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        padded, windows = before_views(node.inputs[0]), windows_of(node)
        pad = padded.made_by("PAD")
        if pad is None or node.option("padding") != Padding.VALID or not windows:
            return None
        x, margins = pad.inputs[0], spatial_margins(pad)
        axes = spatial_axes(node, [(padded, node.inputs[0])])
        if not (axes and margins and x.shape):
            return None
        for axis, margin, size in zip(axes, margins, x.shape[1:-1], strict=True):
            is_same = replace(windows[axis - 1], pads=margin).is_same(size)
            require(is_same, "SAME padding adds other zeros, at this size or another", padded)
        inputs = [as_image(op, x, axes), *node.inputs[1:]]
        return op.clone(node, inputs, like=node.output, padding=Padding.SAME)
