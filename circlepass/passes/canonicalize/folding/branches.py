"""An IF whose condition is constant becomes the branch that it takes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from circlepass.ir import ABSENT, DType, Graph, Node, Value
from circlepass.ops import completed, settle_shapes
from circlepass.rewrite import Numbers, Patch, Rule, Stage, require
from circlepass.rewrite.patch import Context


class TakenBranch(Rule):
    roots = ("IF",)
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED
    """The branch's constants only move."""

    def rewrite(self, op: Patch, node: Node) -> None:
        condition, *arguments = node.inputs
        if condition.dtype is not DType.BOOL or condition.size != 1 or condition.scalar is None:
            return
        branch = node.option("then_subgraph" if condition.scalar else "else_subgraph")
        require(op.context.remembered(_calls)[branch] == 1, "the branch is also called elsewhere")
        require(node.is_pure and _can_move(branch), "the branch holds what cannot be moved")
        require(_types(arguments) == _types(branch.inputs), "the branch declares other inputs")
        settle_shapes(branch)
        copies = {ABSENT: ABSENT} | dict(zip(branch.inputs, arguments, strict=True))
        for value in branch.values:
            if value.buffer is not None:
                copies[value] = Value(
                    value.dtype, value.shape, None, value.quantization, value.buffer, value.sparsity
                )
        for inner in branch.nodes:
            clone = op.node(
                inner.op, [copies[v] for v in inner.inputs], inner.options, inner.outputs
            )
            clone.version = inner.version
            copies.update(zip(inner.outputs, clone.outputs, strict=True))
        op.stop_at(*arguments)
        for old, result in zip(node.outputs, branch.outputs, strict=True):
            new = copies[result]
            if new.producer in op.nodes and completed(old.shape, new.shape) == new.shape:
                new.shape = old.shape  # Less is known of an IF's result than of its branch's.
            op.replace(old, new)


def _calls(context: Context) -> Counter[Graph]:
    called = [graph for node in context.model.nodes() for graph in node.subgraphs]
    return Counter([*called, *context.model.entry_graphs])


def _types(values: Iterable[Value]) -> list[object]:
    return [(value.dtype, value.shape, value.quantization) for value in values]


def _can_move(branch: Graph) -> bool:
    """Whether it holds only what a patch can carry."""
    return not any(node.intermediates for node in branch.nodes) and all(
        (value.producer or value.is_input or value.buffer is not None)
        and not (value.opaque or value.pinned)
        and not (value.quantization and value.quantization.details)
        for value in branch.values
    )
