"""Computed scalars as tensors of one element, from where they arise to where they are read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from circlepass.ir import DType, Node, Value
from circlepass.ir.constants import is_stored
from circlepass.ops import VIEWS, data
from circlepass.passes.common.low_rank import viewed
from circlepass.passes.common.views import passed_on
from circlepass.passes.legalize import rank
from circlepass.rewrite import Numbers, Patch, Rule, Stage, require

_RULES = rank.AlongOneAxis, rank.Broadcast, rank.Elementwise, rank.Gather, rank.GatherNd
_FORMS: dict[str, rank.AtRankFour] = dict.fromkeys(VIEWS, rank.View()) | {
    kind: rule() for rule in (*_RULES, rank.Join, rank.Reduce, rank.Slice) for kind in rule.roots
}


class Scalars(Rule):
    """Carry computed scalars as tensors of one element, if the target fails on rank 0."""

    name = "decompose_scalars"
    roots = frozenset(_FORMS)
    stage = Stage.LEGALIZE
    numbers = Numbers.EXACT
    shares = True
    materializations = ("RESHAPE",)

    def rewrite(self, op: Patch, node: Node) -> None:
        if node.graph is None or not _has_form(node) or not any(map(_is_scalar, node.outputs)):
            return
        if not op.context.target.fault(node):
            return
        members, lifted = _below(node), dict[Value, Value]()
        for member in (each for each in node.graph.nodes if each in members):
            for old, new in zip(member.outputs, _rebuilt(op, member, lifted), strict=True):
                if not _is_scalar(old):
                    op.replace(old, passed_on(op, viewed(op, new, old.dims), old))
                    continue
                lifted[old] = viewed(op, new, (1,))
                if old.is_visible or not members.issuperset(old.users):
                    op.replace(old, _as_scalar(op, lifted[old]))


def _is_scalar(value: Value) -> bool:
    return value.shape == () and not is_stored(value)


def _has_form(node: Node) -> bool:
    values = [*node.inputs, *node.outputs]
    return (
        node.op in _FORMS
        and bool(node.outputs)
        and all(each.size for each in values if not each.is_const)
    )


def _below(root: Node) -> set[Node]:
    """`root`, and the operators that its scalars reach as data."""
    found, pending = set[Node](), [root]
    while pending:
        if (node := pending.pop()) not in found and _has_form(node):
            found.add(node)
            pending += [user for each in filter(_is_scalar, node.outputs) for user in each.users]
    return found


def _rebuilt(op: Patch, node: Node, lifted: dict[Value, Value]) -> Sequence[Value]:
    op.stop_at(*(each for each in node.inputs if each not in lifted))
    op.take_activation(node)
    wider = replace(
        node,
        inputs=[lifted.get(v) or op.replacements.get(v, v) for v in node.inputs],
        outputs=[Value(v.dtype, v.shape or (1,), None, v.quantization) for v in node.outputs],
    )
    x = data(wider)
    return require(_FORMS[node.op].results(op, wider, x, x.dims), "it has no form at another rank")


def _as_scalar(op: Patch, x: Value) -> Value:
    """A reduction of the one element stands in for the RESHAPE, which GPUs get wrong."""
    require(not x.is_quantized, "a quantized scalar is read as one", x)
    return op.REDUCE_ANY(x, [0]) if x.dtype is DType.BOOL else op.SUM(x, [0])
