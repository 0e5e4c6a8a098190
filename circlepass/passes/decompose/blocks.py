"""SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND: a dilation around a convolution, and else a move."""

import numpy as np

from circlepass.analysis.axes import flat
from circlepass.ir import Node, Padding, Shape, Value
from circlepass.ops import product
from circlepass.passes.decompose.rank import AtRankFour
from circlepass.patterns import Expr, constant, ops
from circlepass.rewrite import Pass, Patch, Pattern, require
from circlepass.rewrite.low_rank import sliced, transposed, viewed


class Dilation(Pattern):
    def pattern(self, x: Expr, block: Expr, pads: Expr, again: Expr, crops: Expr) -> Expr:
        spread = ops.SPACE_TO_BATCH_ND(x, constant(block), constant(pads))
        conv = ops("CONV_2D", "DEPTHWISE_CONV_2D")(spread, ...).named("conv")
        return ops.BATCH_TO_SPACE_ND(conv, constant(again), constant(crops))

    def replacement(
        self, op: Patch, x: Value, conv: Node, block: Value, pads: Value, again: Value, crops: Value
    ) -> Value:
        rates = block.ints or ()
        require(len(rates) == 2 and rates == again.ints, "the blocks differ, or are not planar")
        steps = ("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor")
        is_plain = conv.option("padding") == Padding.VALID and {*map(conv.option, steps)} == {1}
        require(is_plain, "the convolution pads, strides or dilates", conv.output)
        margins = np.asarray(pads.const) - np.asarray(crops.const)
        require(margins.min() >= 0, "more is cropped than was padded")
        reach = np.multiply(rates, np.subtract((conv.inputs[1].shape or ())[1:3], 1))
        is_same = np.array_equal(margins, np.stack([reach // 2, reach - reach // 2], 1))
        if margins.any() and not is_same:
            x = op.PAD(x, [[0, 0], *margins.tolist(), [0, 0]])
        op.take_activation(conv)
        return op.clone(
            conv,
            [x, *conv.inputs[1:]],
            like=op.root.output,
            padding=Padding.SAME if is_same else Padding.VALID,
            dilation_h_factor=rates[0],
            dilation_w_factor=rates[1],
        )


class Blocks(AtRankFour):
    """Spell a SPACE_TO_BATCH_ND or BATCH_TO_SPACE_ND that the target lacks with TRANSPOSE."""

    name = "decompose_space_to_batch"
    roots = ("BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND")

    def results(self, op: Patch, node: Node, x: Value, shape: Shape) -> list[Value]:
        blocks, margins = (require(v.ints, "its blocks are computed") for v in node.inputs[1:])
        require(x.size, "the shape is dynamic", x)
        count, rest = len(blocks), product(shape[len(blocks) + 1 :])
        pairs = list(zip(margins[::2], margins[1::2], strict=True))
        if node.op == "SPACE_TO_BATCH_ND":
            if any(margins):
                x = op.PAD(x, [(0, 0), *pairs, *[(0, 0)] * (len(shape) - count - 1)])
            outer = (node.output.shape or ())[1 : count + 1]
            split = (shape[0], *flat(zip(outer, blocks, strict=True)), rest)
            axes = (*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2))
            return [transposed(op, x, split, axes)]
        batch, outer = shape[0] // product(blocks), shape[1 : count + 1]
        axes = (count, *flat((count + 1 + n, n) for n in range(count)), 2 * count + 1)
        x = transposed(op, x, (*blocks, batch, *outer, rest), axes)
        whole = (batch, *map(product, zip(outer, blocks, strict=True)), rest)
        cuts = {n: range(a, whole[n] - b) for n, (a, b) in enumerate(pairs, 1)}
        return [sliced(op, viewed(op, x, whole), whole, cuts)]


PASSES = [
    Pass(
        "fuse_dilation",
        "Turn SPACE_TO_BATCH_ND, a convolution and BATCH_TO_SPACE_ND into a dilated convolution.",
        Dilation,
        suits=lambda target: not target.has("SPACE_TO_BATCH_ND"),
    ),
]
