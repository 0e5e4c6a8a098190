"""A mean can take over the mean or the TRANSPOSE before it."""

from __future__ import annotations

from circlepass.analysis.axes import keeps_order, permutation
from circlepass.ir import DType, Node, Shape, Value
from circlepass.ops import REDUCTIONS, Builder
from circlepass.passes.layout.rebuilding import has_plain_type, is_axis_blind
from circlepass.rewrite import Numbers, Pass, Patch, Rule
from circlepass.rewrite.views import passed_on, stand_in


def reduced_axes(node: Node) -> set[int] | None:
    listed, rank = node.inputs[1].ints, node.inputs[0].rank
    return {axis % rank for axis in listed} if listed and rank else None


def reduced_first(op: Builder, node: Node, source: Value, axes: Shape) -> tuple[Value, Shape]:
    """For `node` on TRANSPOSE(source, axes): `node` on `source`, and the permutation still due."""
    gone = {axes[axis] for axis in reduced_axes(node) or ()}
    like = Value(node.output.dtype, None, None, node.output.quantization)
    result = op.node(node.op, [source, sorted(gone)], node.options, [like]).output
    left = [axis for axis in axes if node.option("keep_dims") or axis not in gone]
    return result, tuple(map(sorted(left).index, left))


class MeanOfMean(Rule):
    roots = ("MEAN",)

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        inner = node.inputs[0].made_by("MEAN") if node.inputs[0].sole_user else None
        if inner is None or node.output.dtype is not DType.FLOAT32:
            return None
        source, first, second = inner.inputs[0], reduced_axes(inner), reduced_axes(node)
        if first is None or second is None:
            return None
        left = [a for a in range(source.rank or 0) if inner.option("keep_dims") or a not in first]
        axes = sorted(first.union(left[axis] for axis in second))
        result = op.MEAN(source, axes, keep_dims=node.output.rank == source.rank)
        if result.rank != node.output.rank:
            return stand_in(op, result, node.output)
        result.shape = node.output.shape
        return result


class MeanOfTranspose(Rule):
    roots = REDUCTIONS
    numbers = Numbers.QUANTIZED

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        value, old = node.inputs[0], node.output
        above = value.made_by("TRANSPOSE") if value.sole_user else None
        axes = permutation(above) if above else None
        if above is None or axes is None or reduced_axes(node) is None or not is_axis_blind(node):
            return None
        source = above.inputs[0]
        if source.quantization != value.quantization or not has_plain_type(source):
            return None
        result, due = reduced_first(op, node, source, axes)
        if result.shape is None or not keeps_order(result.shape, due):
            return None
        return (
            passed_on(op, result, old) if result.shape == old.shape else stand_in(op, result, old)
        )


PASSES = [
    Pass("fuse_mean_with_mean", "Merge two MEANs in a row.", MeanOfMean),
    Pass(
        "fuse_transpose_with_mean",
        "Remove a TRANSPOSE whose effect is lost in the MEAN, or other reduction, after it.",
        MeanOfTranspose,
    ),
]
