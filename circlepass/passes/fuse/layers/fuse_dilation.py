"""TensorFlow dilates a convolution by moving the phases of its input into the batch."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from circlepass.analysis.offsets import constant_difference, measured
from circlepass.ir import Node, Padding, Value
from circlepass.ops import BINARY, CONVOLUTIONS, UNARY, Window, windows_of
from circlepass.passes.fuse.layers.windows import (
    as_image,
    before_views,
    shaped_as,
    spatial_axes,
    spatial_margins,
)
from circlepass.rewrite import MatchFailure, Numbers, Patch, Rule, Stage, require

_MAX_STEPS = 6


class FuseDilation(Rule):
    """Turn SPACE_TO_BATCH_ND, a convolution and BATCH_TO_SPACE_ND into a dilated convolution."""

    name = "fuse_dilation"
    roots = ("BATCH_TO_SPACE_ND",)
    stage = Stage.RECOGNISE
    numbers = Numbers.QUANTIZED

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        conv, steps = _path_from_convolution(node.inputs[0])
        spread = conv and before_views(conv.inputs[0]).made_by("SPACE_TO_BATCH_ND")
        if conv is None or spread is None or not (windows := windows_of(conv)):
            return None
        (x, block, pads), (_, again, crops) = spread.inputs, node.inputs
        pairs = [(spread.output, conv.inputs[0]), (conv.output, node.inputs[0])]
        axes = require(spatial_axes(conv, pairs), "a reshape mixes the axes", conv.output)
        rates = block.ints or ()
        require(len(rates) == len(axes) and rates == again.ints, "the blocks differ")
        strides = {each.stride for each in windows}
        require(strides == {1}, "the convolution has strides", conv.output)
        _require_same_numbers([spread, node])
        kept = constant_difference(pads, crops)
        if kept is None:
            raise MatchFailure("what is padded and not cropped depends on the input", pads)
        if (pad := x.made_by("PAD")) and x.sole_user and (causal := spatial_margins(pad)):
            x, kept = pad.inputs[0], kept + causal
        margins = np.zeros((2, 2), int)
        for axis, rate, margin in zip(axes, rates, kept, strict=True):
            window = windows[axis - 1]
            margins[axis - 1] = margin + np.multiply(window.margin(), rate)
            windows[axis - 1] = Window(window.taps, 1, window.dilation * rate)
        require(margins.min() >= 0, "more is cropped than was padded")
        is_same = np.array_equal(margins, [replace(each, pads=None).margin() for each in windows])
        image = as_image(op, x, axes)
        if margins.any() and not is_same:
            image = op.PAD(image, [[0, 0], *margins.tolist(), [0, 0]])
        op.keep(block, pads, again, crops)
        op.stop_at(*measured(pads, crops))
        op.take_activation(conv)
        image = op.clone(
            conv,
            [image, *conv.inputs[1:]],
            padding=Padding.SAME if is_same else Padding.VALID,
            dilation_h_factor=windows[0].dilation,
            dilation_w_factor=windows[1].dilation,
        )
        for step in steps:
            op.take_activation(step)
            image = op.clone(
                step, [each if _is_by_channel(each) else image for each in step.inputs]
            )
        result = shaped_as(op, image, axes, node.output)
        result.shape = node.output.shape  # Computed crops may have hidden some of it.
        return result


def _is_by_channel(value: Value) -> bool:
    is_constant = value.is_const or value.buffer is not None
    return is_constant and value.shape is not None and set(value.shape[:-1]) <= {1}


def _path_from_convolution(value: Value) -> tuple[Node | None, list[Node]]:
    """The convolution, and the operators after it that treat all positions alike."""
    steps: list[Node] = []
    channels = value.dims[-1:]
    for _ in range(_MAX_STEPS):
        node = (value := before_views(value)).producer
        if node is None or node.op in CONVOLUTIONS:
            return node, steps
        operands = {each for each in node.inputs if not _is_by_channel(each)}
        if not (node.op in UNARY or node.op in BINARY) or len(operands) != 1:
            break
        steps.insert(0, node)
        value, result = operands.pop(), value
        if not value.shape or value.shape != result.shape or value.shape[-1:] != channels:
            break
    return None, []


def _require_same_numbers(moves: list[Node]) -> None:
    for move in moves:
        is_kept = move.inputs[0].quantization == move.output.quantization
        require(is_kept, "the quantization changes on the way", move.output)
