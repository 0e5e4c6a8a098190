"""A convolution pads for nothing, but only if the PAD comes right before it."""

import numpy as np

from circlepass.analysis.axes import permutation
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, constant, ops
from circlepass.rewrite import Numbers, Stage


class PadAfterTranspose(Pattern):
    """Move a PAD of height and width below the TRANSPOSE between it and a convolution."""

    name = "forward_pad_to_conv"
    stage = Stage.POLISH
    numbers = Numbers.EXACT

    def pattern(self, x: Expr, widths: Expr) -> Expr:
        return ops.TRANSPOSE(ops.PAD(x, constant(widths)).named("pad"), ...).where(rank=4)

    def replacement(self, op: Patch, pad: Node, x: Value, widths: Value) -> Value | None:
        old, axes = op.root.output, permutation(op.root)
        reader = old.sole_user
        if not axes or reader is None or reader.op not in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            return None
        moved = np.asarray(widths.const)[list(axes)]
        if reader.inputs[0] is not old or moved[[0, 3]].any():
            return None
        return op.clone(pad, [op.TRANSPOSE(x, axes), moved], like=old)
