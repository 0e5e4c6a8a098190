"""An IF whose condition is constant becomes the branch that it takes."""

from __future__ import annotations

from collections import Counter

from circlepass.ir import ABSENT, DType, Graph, Node, Value
from circlepass.ops import completed, settle_shapes
from circlepass.rewrite import Numbers, Patch, Rule, Stage


class TakenBranch(Rule):
    roots = ("IF",)
    stage = Stage.PREPARE
    numbers = Numbers.QUANTIZED
    grows = True
    """The branch's constants only move."""

    def rewrite(self, op: Patch, node: Node) -> None:
        condition, *arguments = node.inputs
        if condition.dtype is not DType.BOOL or condition.size != 1 or condition.scalar is None:
            return
        branch = node.option("then_subgraph" if condition.scalar else "else_subgraph")
        if not node.is_pure or not _can_move(op, branch) or not _fit(arguments, branch.inputs):
            return
        settle_shapes(branch)
        copies = {ABSENT: ABSENT} | dict(zip(branch.inputs, arguments, strict=True))
        for value in branch.values:
            if value.buffer is not None:
                copies[value] = Value(
                    value.dtype, value.shape, None, value.quantization, value.buffer, value.sparsity
                )
        for inner in branch.nodes:
            twin = op.node(
                inner.op, [copies[v] for v in inner.inputs], inner.options, inner.outputs
            )
            twin.version = inner.version
            copies.update(zip(inner.outputs, twin.outputs, strict=True))
        op.stop_at(*arguments)
        for old, result in zip(node.outputs, branch.outputs, strict=True):
            new = copies[result]
            if new.producer in op.nodes and completed(old.shape, new.shape) == new.shape:
                new.shape = old.shape  # Less is known of an IF's result than of its branch's.
            op.replace(old, new)


def _fit(arguments: list[Value], parameters: tuple[Value, ...]) -> bool:
    """Whether what the branch declares holds for what it is given."""
    given, declared = (
        [(value.dtype, value.shape, value.quantization) for value in values]
        for values in (arguments, parameters)
    )
    return given == declared


def _can_move(op: Patch, branch: Graph) -> bool:
    """Whether nothing else needs the branch, and it holds only what a patch can carry."""
    memory, model = op.context.memory, op.context.model
    if TakenBranch not in memory:
        called = [graph for node in model.nodes() for graph in node.subgraphs]
        memory[TakenBranch] = Counter([*called, *model.entry_graphs])
    return (
        memory[TakenBranch][branch] == 1
        and not any(node.intermediates for node in branch.nodes)
        and all(
            (value.producer or value.is_input or value.buffer is not None)
            and not (value.opaque or value.pinned)
            and not (value.quantization and value.quantization.details)
            for value in branch.values
        )
    )
