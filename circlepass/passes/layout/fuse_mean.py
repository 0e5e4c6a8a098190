"""A mean can take over the mean or the TRANSPOSE before it."""

from math import prod

from circlepass.analysis.axes import keeps_order, permutation
from circlepass.ir import DYNAMIC, DType, Shape
from circlepass.ops import REDUCTIONS, UNARY, Builder, worked_axes
from circlepass.passes.common.views import passed_on, stand_in
from circlepass.passes.layout.rebuilding import is_axis_blind, keeps_numbers
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, ops, require
from circlepass.rewrite import Numbers, Stage

_NO_AXES = "the axes are not listed in a constant"
_LONGEST_SUM = 256
"""Kernels add in a row, and terms with an offset all round the same way. Up to here the error stays
within a few times that of two short sums. At 224 x 224 it is thousands of times that."""


def reduced_first(op: Builder, node: Node, source: Value, axes: Shape) -> tuple[Value, Shape]:
    """Reduce `source` in place of its TRANSPOSE by `axes`. Also give the permutation still due."""
    gone = {axes[axis] for axis in worked_axes(node) or ()}
    like = Value(node.output.dtype, None, None, node.output.quantization)
    result = op.node(node.op, [source, sorted(gone)], node.options, [like]).output
    left = [axis for axis in axes if node.option("keep_dims") or axis not in gone]
    return result, tuple(map(sorted(left).index, left))


class MeanOfMean(Pattern):
    """Merge two MEANs in a row, unless one long sum would lose digits."""

    name = "fuse_mean_with_mean"
    stage = Stage.SIMPLIFY

    def pattern(self, x: Expr) -> Expr:
        return ops.MEAN(ops.MEAN(x, ...).named("inner"), ...)

    def replacement(self, op: Patch, x: Value, inner: Node) -> Value | None:
        first, second = ({*require(worked_axes(each), _NO_AXES)} for each in (inner, op.root))
        left = [a for a in range(x.rank or 0) if inner.option("keep_dims") or a not in first]
        axes, old = sorted(first.union(left[axis] for axis in second)), op.root.output
        shape = x.declared_shape or ()
        own, added = ([shape[a] for a in each] for each in (first, set(axes) - first))
        is_short = DYNAMIC not in own + added and prod(own + added) <= _LONGEST_SUM
        is_as_long = set(own) <= {1} or set(added) <= {1}
        require(is_short or is_as_long, "one long sum would lose digits", old)
        result = op.MEAN(x, axes, keep_dims=old.rank == x.rank)
        if result.rank != old.rank:
            return stand_in(op, result, old)
        result.shape = old.shape
        return result


class MeanOfTranspose(Pattern):
    """Remove a TRANSPOSE whose effect is lost in the MEAN, or other reduction, after it."""

    name = "fuse_transpose_with_mean"
    stage = Stage.SIMPLIFY
    numbers = Numbers.QUANTIZED

    def pattern(self, x: Expr) -> Expr:
        moved = ops.TRANSPOSE(x, ...).named("move").where(keeps_numbers)
        mapped = ops(*UNARY)(moved, ...).named("function").where(dtype="float32")
        return ops(*REDUCTIONS)(moved | mapped, ...)

    def replacement(self, op: Patch, x: Value, move: Node, function: Node | None) -> Value | None:
        if function is not None:
            if function.is_custom or x.dtype is not DType.FLOAT32:
                return None
            x = op.clone(function, [x])
        axes = require(permutation(move), _NO_AXES)
        require(worked_axes(op.root), _NO_AXES)
        result, due = reduced_first(op, op.root, x, axes)
        if result.shape is None or not keeps_order(result.shape, due):
            return None
        require(is_axis_blind(op.root), "an integer reduction rounds differently on other axes")
        old = op.root.output
        return (passed_on if result.shape == old.shape else stand_in)(op, result, old)
