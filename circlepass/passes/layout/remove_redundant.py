"""Two RESHAPEs in a row are one, and so are two TRANSPOSEs."""

from circlepass.analysis.axes import permutation, permuted
from circlepass.ops import VIEWS, reshape_target
from circlepass.passes.common.views import passed_on, reshaped_as, stand_in
from circlepass.patterns import Expr, Node, Patch, Pattern, Value, ops
from circlepass.rewrite import MatchFailure, Numbers, Stage


class Merge(Pattern):
    stage = Stage.SIMPLIFY
    numbers = Numbers.EXACT
    shares = True


class MergeReshapes(Merge):
    """Merge RESHAPEs that follow each other."""

    name = "remove_redundant_reshape"

    def pattern(self, x: Expr) -> Expr:
        return ops.RESHAPE(ops(*VIEWS)(x, ...), ...)

    def replacement(self, op: Patch, x: Value) -> Value | None:
        if 0 in (reshape_target(op.root) or ()):  # It may refer to a dimension of the inner result.
            return stand_in(op, x, op.root.output)
        return reshaped_as(op, x, op.root)


class MergeTransposes(Merge):
    """Merge TRANSPOSEs that follow each other, and remove those that cancel."""

    name = "remove_redundant_transpose"

    def pattern(self, x: Expr) -> Expr:
        return ops.TRANSPOSE(ops.TRANSPOSE(x, ...).named("inner") | x, ...)

    def replacement(self, op: Patch, x: Value, inner: Node | None) -> Value | None:
        axes = permutation(op.root)
        if inner is not None:
            first = permutation(inner)
            if first is None or axes is None or len(first) != len(axes):
                raise MatchFailure("a permutation is not known before run time")
            axes = permuted(first, axes)
        if axes is not None and list(axes) == sorted(axes):
            return passed_on(op, x, op.root.output)
        return op.TRANSPOSE(x, axes, like=op.root.output) if inner else None
