"""Depthwise convolutions, in the forms for which XNNPACK has a kernel of their own."""

from __future__ import annotations

from itertools import product
from typing import TypeAlias

import numpy as np

from circlepass.analysis.layers import Layer
from circlepass.analysis.work import FAST_TAPS
from circlepass.ir import Array, Padding
from circlepass.ops import windows_of
from circlepass.passes.common.views import cropped
from circlepass.patterns import Expr, Node, Patch, Value, ops, require
from circlepass.rewrite import Lowering, Pass
from circlepass.rewrite.weights import stored_like

Taps: TypeAlias = tuple[range, range]
"""Some rows and columns of a kernel."""

_NOT_PLAIN = "the weights and the bias are not plain float constants"


def _plain_layer(node: Node) -> tuple[Layer, Array]:
    layer = require(Layer.of(node, node.op), _NOT_PLAIN, node.output)
    return layer, require(layer.weights.const, _NOT_PLAIN, layer.weights)


class GroupsOfOneChannel(Lowering):
    trusts_sizes = True  # The number of channels says how many groups there are.

    def pattern(self) -> Expr:
        return ops.CONV_2D.named("node")

    def replacement(self, op: Patch, node: Node) -> Value | None:
        given, taken = ((each.shape or (0,))[-1] for each in node.inputs[:2])
        if not given > taken == 1:
            return None
        layer, kernel = _plain_layer(node)
        require(not layer.channels % given, "the groups differ in size", layer.weights)
        steps = ("padding", "stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor")
        return op.DEPTHWISE_CONV_2D(
            layer.source,
            stored_like(op, kernel.transpose(3, 1, 2, 0), layer.weights),
            layer.bias or np.zeros(layer.channels, np.float32),
            like=node.output,
            depth_multiplier=layer.channels // given,
            fused_activation_function=op.take_activation(node),
            **{name: node.option(name) for name in steps},
        )


class SumOfSmallKernels(Lowering):
    """Each tap goes to one part, so that no product is added, and none is by a new zero."""

    def pattern(self) -> Expr:
        return ops.DEPTHWISE_CONV_2D.named("node")

    def replacement(self, op: Patch, node: Node) -> Value | None:
        sizes = node.inputs[1].dims[1:3]
        if np.prod(sizes) <= FAST_TAPS:
            return None
        layer, kernel = _plain_layer(node)
        x, whole = layer.source, (range(sizes[0]), range(sizes[1]))
        rates = [node.option(f"dilation_{axis}_factor") for axis in "hw"]
        is_same = node.option("padding") == Padding.SAME
        windows = windows_of(node)
        stride = max(each.stride for each in windows)
        centred = _interleaved(whole) if is_same and stride <= 2 else None
        if is_same and not centred:
            require(stride == 1, "its padding depends on the size of its input", x)
            x = op.PAD(x, [(0, 0), *(each.margin() for each in windows), (0, 0)])
        zeros, parts = op.constant(np.zeros(layer.channels)), list[Value]()
        for rows, columns in centred or _tiles(*sizes):
            unread = {
                axis: (taps.start * rate, (taps.stop - size) * rate)
                for axis, taps, size, rate in zip(
                    (1, 2), (rows, columns), sizes, rates, strict=True
                )
            }
            inputs = [
                x if centred else cropped(op, x, unread),
                stored_like(op, kernel[:, rows][:, :, columns], layer.weights),
                zeros if parts else layer.bias or zeros,
            ]
            options = {
                "padding": Padding.SAME if centred else Padding.VALID,
                "dilation_h_factor": rates[0] * rows.step,
                "dilation_w_factor": rates[1] * columns.step,
            }
            part = op.clone(node, inputs, fused_activation_function=0, **options)
            parts.append(op.ADD(parts[-1], part) if parts else part)
        return op.activated(parts[-1])


def _interleaved(taps: Taps) -> list[Taps] | None:
    """Split into parts that share the kernel's centre, which SAME padding keeps in place. Each
    takes every other tap of an odd number."""
    if len(taps[0]) * len(taps[1]) <= FAST_TAPS:
        return [taps]
    odd = [axis for axis in (0, 1) if len(taps[axis]) % 2 and len(taps[axis]) > 3]
    if not odd:
        return None
    axis, parts = max(odd, key=lambda each: len(taps[each])), []
    for half in (taps[axis][::2], taps[axis][1::2]):
        if not (found := _interleaved((taps[0], half) if axis else (half, taps[1]))):
            return None
        parts += found
    return parts


def _tiles(height: int, width: int) -> list[Taps]:
    """The fewest blocks of neighbouring taps."""

    def runs(size: int, length: int) -> list[range]:
        return [range(size)[start : start + length] for start in range(0, size, length)]

    heights = range(1, min(height, FAST_TAPS) + 1)
    return min(([*product(runs(height, n), runs(width, FAST_TAPS // n))] for n in heights), key=len)


PASSES = [
    Pass(
        "replace_grouped_conv_with_depthwise",
        "Turn a float CONV_2D with one input channel in each group into DEPTHWISE_CONV_2D.",
        GroupsOfOneChannel,
    ),
    Pass(
        "decompose_large_depthwise",
        f"Lower a float DEPTHWISE_CONV_2D of more than {FAST_TAPS} taps to a sum of smaller ones.",
        SumOfSmallKernels,
    ),
]
