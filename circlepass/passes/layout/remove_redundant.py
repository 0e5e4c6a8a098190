"""Two RESHAPEs in a row are one, and so are two TRANSPOSEs."""

from circlepass.analysis.axes import permutation, permuted
from circlepass.ir import Node, Value
from circlepass.match import Expr, ops
from circlepass.ops import VIEWS, reshape_target
from circlepass.rewrite import MatchFailure, Numbers, Pass, Patch, Pattern, Stage
from circlepass.rewrite.views import passed_on, reshaped_as, stand_in


class Merge(Pattern):
    stage = Stage.SIMPLIFY
    numbers = Numbers.EXACT
    shares = True


class MergeReshapes(Merge):
    def pattern(self, x: Expr) -> Expr:
        return ops.RESHAPE(ops(*VIEWS)(x, ...), ...)

    def replacement(self, op: Patch, x: Value) -> Value | None:
        if 0 in (reshape_target(op.root) or ()):  # It may refer to a dimension of the inner result.
            return stand_in(op, x, op.root.output)
        return reshaped_as(op, x, op.root)


class MergeTransposes(Merge):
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


PASSES = [
    Pass("remove_redundant_reshape", "Merge RESHAPEs that follow each other.", MergeReshapes),
    Pass(
        "remove_redundant_transpose",
        "Merge TRANSPOSEs that follow each other, and remove those that cancel.",
        MergeTransposes,
    ),
]
