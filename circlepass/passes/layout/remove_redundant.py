"""Two RESHAPEs in a row are one, and so are two TRANSPOSEs."""

from __future__ import annotations

from circlepass.analysis.axes import permutation
from circlepass.ir import Node, Value
from circlepass.ops import VIEWS, reshape_target
from circlepass.rewrite import Numbers, Pass, Patch, Rule
from circlepass.rewrite.views import passed_on, reshaped_as, stand_in


class MergeReshapes(Rule):
    roots = ("RESHAPE",)
    numbers = Numbers.EXACT
    shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        inner = node.inputs[0].made_by(*VIEWS)
        if inner is None:
            return None
        source = inner.inputs[0]
        op.stop_at(*inner.inputs, *node.inputs[1:])
        if 0 in (reshape_target(node) or ()):  # It may refer to a dimension of the inner result.
            return stand_in(op, source, node.output)
        return reshaped_as(op, source, node)


class MergeTransposes(Rule):
    roots = ("TRANSPOSE",)
    numbers = Numbers.EXACT
    shares = True

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        source, axes = node.inputs[0], permutation(node)
        if axes is None:
            return None
        inner = source.made_by("TRANSPOSE")
        first = permutation(inner) if inner else None
        if inner and first is not None and len(first) == len(axes):
            source, axes = inner.inputs[0], tuple(first[axis] for axis in axes)
        if list(axes) == sorted(axes):
            return passed_on(op, source, node.output)
        return None if source is node.inputs[0] else op.TRANSPOSE(source, axes, like=node.output)


PASSES = [
    Pass("remove_redundant_reshape", "Merge RESHAPEs that follow each other.", MergeReshapes),
    Pass(
        "remove_redundant_transpose",
        "Merge TRANSPOSEs that follow each other, and remove those that cancel.",
        MergeTransposes,
    ),
]
