"""A convolution after a nearest-neighbour upsampling multiplies the same pixel many times.

Each tap's product is worked out once, on the small image. DEPTH_TO_SPACE lays those out with the
taps reversed, so that any run of neighbours holds each tap once:

    pixel         i - 1       i       i + 1
    tap           2 1 0     2 1 0     2 1 0
    result 2i         *     * *
    result 2i + 1             * *     *

A filter of ones adds up the runs, and a resize picks those that are results.
"""

from __future__ import annotations

import numpy as np

from circlepass.analysis.layers import Layer
from circlepass.analysis.precision import require_precision
from circlepass.ir import Array, Node, Padding, Value
from circlepass.ops import Window, windows_of
from circlepass.passes.reparameterize.projection import PACKED
from circlepass.rewrite import Pass, Patch, Rule, Stage, require
from circlepass.rewrite.weights import stored_like

_TAPS_AND_FACTORS = {(2, 2), (3, 2), (3, 4)}
"""For these pairs the resize picks the right runs, also as its kernels round."""
_STRIDES = {"stride_h": 1, "stride_w": 1}


class ConvolveFirst(Rule):
    roots = ("CONV_2D",)
    stage = Stage.POLISH
    is_speculative = shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        source = node.inputs[0]
        joint = source.made_by("CONCATENATION")
        is_joined = joint and joint.option("axis") in (3, -1) and not joint.activation
        parts = joint.inputs if joint and is_joined else [source]
        resizes = [each.made_by("RESIZE_NEAREST_NEIGHBOR") for each in parts]
        if not any(resizes) or (layer := Layer.of(node, "CONV_2D")) is None:
            return None
        _, taps, _, depth = layer.weights.dims
        sizes = [(each.shape or (0,))[-1] for each in parts]
        is_plain = {*windows_of(node)} == {Window(taps, pads=None)}
        if not is_plain or min(sizes) < 1 or sum(sizes) != depth:
            return None
        places = [n for n, each in enumerate(resizes) if each and _fits(each, taps)]
        if not places:
            return None
        require_precision(layer.bias_numbers, node.output)
        op.stop_at(*node.inputs[1:])
        place, weights = max(places, key=sizes.__getitem__), layer.weights
        kernels = np.split(require(weights.const, PACKED, weights), np.cumsum(sizes)[:-1], 3)
        others, resize = parts[:place] + parts[place + 1 :], resizes[place]
        assert resize is not None
        if joint is None or not others:
            return _upsampled(op, layer, resize, kernels[0], op.take_activation(node))
        upsampled = _upsampled(op, layer, resize, kernels.pop(place), 0)
        x = op.clone(joint, others) if len(others) > 1 else others[0]
        rest = stored_like(op, np.concatenate(kernels, 3), weights)
        direct = op.clone(node, [x, rest, np.zeros(layer.channels)], fused_activation_function=0)
        return op.activated(op.ADD(direct, upsampled, like=node.output))


def _fits(resize: Node, taps: int) -> bool:
    """Whether it repeats each pixel by a factor that suits a kernel of this many `taps`."""
    before, after = (v.dims[1:3] for v in (resize.inputs[0], resize.output))
    if len(before) != 2 or min(before) < 1 or resize.option("align_corners"):
        return False
    factors = (factor for each, factor in _TAPS_AND_FACTORS if each == taps)
    return any(after == (factor * before[0], factor * before[1]) for factor in factors)


def _upsampled(op: Patch, layer: Layer, resize: Node, kernel: Array, activation: int) -> Value:
    outputs, taps, _, depth = kernel.shape
    by_tap = kernel[:, ::-1, ::-1].transpose(1, 2, 0, 3).reshape(-1, 1, 1, depth)
    weights = stored_like(op, by_tap, layer.weights)
    products = op.CONV_2D(
        resize.inputs[0], weights, np.zeros(len(by_tap)), padding=Padding.VALID, **_STRIDES
    )
    sums = op.DEPTHWISE_CONV_2D(
        op.DEPTH_TO_SPACE(products, block_size=taps),
        np.ones((1, taps, taps, outputs)),
        layer.bias or np.zeros(outputs),
        padding=Padding.SAME,
        depth_multiplier=1,
        fused_activation_function=activation,
        **_STRIDES,
    )
    op.stop_at(resize.inputs[1])
    size = resize.output.dims[1:3]
    if sums.dims[1:3] == size:
        return sums
    return op.RESIZE_NEAREST_NEIGHBOR(sums, size, half_pixel_centers=True)


PASSES = [
    Pass(
        "convolve_before_upsampling",
        "Do the products of a 2x2 or 3x3 convolution before the nearest-neighbour upsampling that "
        "it reads, also through a concatenation, where that is faster.",
        ConvolveFirst,
    )
]
