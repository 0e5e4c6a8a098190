"""SPLIT_V into equal parts is SPLIT, which more runtimes and delegates have."""

from __future__ import annotations

from circlepass.ir import DYNAMIC, DType, Node
from circlepass.ops import worked_axes
from circlepass.rewrite import Numbers, Patch, Rule, Stage, require


class SplitVToSplit(Rule):
    """Turn a SPLIT_V into equal parts into SPLIT."""

    name = "substitute_splitv_to_split"
    roots = ("SPLIT_V",)
    stage = Stage.LEGALIZE
    numbers = Numbers.EXACT

    def rewrite(self, op: Patch, node: Node) -> None:
        source, axes = node.inputs[0], worked_axes(node)
        if not axes:
            return
        along = axes[0]
        sizes = {result.shape[along] if result.shape else DYNAMIC for result in node.outputs}
        if len(sizes) != 1 or min(sizes) <= 0:
            return
        require(source.dtype is not DType.INT64, "older SPLIT kernels lack int64")
        op.stop_at(*node.inputs)
        split = op.node("SPLIT", [along, source], {"num_splits": len(node.outputs)}, node.outputs)
        for old, new in zip(node.outputs, split.outputs, strict=True):
            op.replace(old, new)
