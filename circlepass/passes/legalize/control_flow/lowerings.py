"""A WHILE becomes its steps, and an IF both of its branches."""

from __future__ import annotations

from circlepass.ir import DType, Node, Value
from circlepass.ir.constants import is_stored
from circlepass.ops import (
    ELEMENTWISE,
    LAYERS,
    MOVEMENT,
    REDUCTIONS,
    RESIZES,
    SELECTS,
    data_inputs,
    names,
)
from circlepass.passes.legalize.control_flow.inliner import Inliner
from circlepass.rewrite import Numbers, Patch, Rule, Stage, require

_TOTAL = (
    ELEMENTWISE
    | LAYERS
    | MOVEMENT
    | REDUCTIONS
    | RESIZES
    | SELECTS
    | names(
        """ADD_N ARG_MAX ARG_MIN AVERAGE_POOL_2D CAST CUMSUM DENSIFY DEQUANTIZE L2_NORMALIZATION
        LOG_SOFTMAX MAX_POOL_2D PRELU QUANTIZE SOFTMAX TOPK_V2"""
    )
)
"""These give a result for any data of the right shape."""
_PARTIAL_ON_INTEGERS = names("DIV FLOOR_DIV FLOOR_MOD LOG POW RSQRT SQRT")
_INDEXED = names("GATHER GATHER_ND")


class _Inlining(Rule):
    stage = Stage.LEGALIZE
    numbers = Numbers.QUANTIZED
    """The operators are copied as they are."""
    materializations = ("DEQUANTIZE", "QUANTIZE")


class UnrolledLoop(_Inlining):
    """Unroll a WHILE whose number of steps is constant. The steps share the weights."""

    name = "unroll_while"
    roots = ("WHILE",)

    def rewrite(self, op: Patch, node: Node) -> None:
        require(node.is_pure, "the loop has state or custom operators")
        inliner = Inliner(op)
        inliner.replace_results(node, inliner.unrolled(node, node.inputs))


class BothBranches(_Inlining):
    """Turn an IF whose branches can both run into those branches and a SELECT_V2."""

    name = "replace_if_with_select"
    roots = ("IF",)

    def rewrite(self, op: Patch, node: Node) -> None:
        condition, *arguments = node.inputs
        require(node.is_pure, "a branch has state or custom operators")
        is_flag = condition.dtype is DType.BOOL and condition.size == 1
        require(is_flag, "the condition is not one bool", condition)
        inliner = Inliner(op)
        if condition.is_const:
            taken = node.option("then_subgraph" if condition.scalar else "else_subgraph")
            inliner.replace_results(node, inliner.call(taken, arguments))
            return
        first, second = (
            [*map(inliner.built, inliner.call(node.option(branch), arguments))]
            for branch in ("then_subgraph", "else_subgraph")
        )
        for each in op.nodes:
            require(not _may_fail(each), f"the condition may guard a {each.kind} that can fail")
        require(len(first) == len(second), "its subgraphs do not fit it")
        results = [_chosen(op, condition, *pair) for pair in zip(first, second, strict=True)]
        inliner.replace_results(node, results)


def _may_fail(node: Node) -> bool:
    """Whether its kernel can stop the run, on the values or sizes that the other branch is for."""
    if node.op not in _TOTAL or any(each.static_shape is None for each in node.outputs):
        return True
    if node.op in _PARTIAL_ON_INTEGERS and not node.output.dtype.is_float:
        return True
    if node.op in _INDEXED:
        table, indices = node.inputs
        axis = node.option("axis") if node.op == "GATHER" else None
        length = min(table.dims, default=0) if axis is None else table.dims[axis]
        return not (indices.ints and min(indices.ints) >= 0 and max(indices.ints) < length)
    is_sizing = (v for v in node.inputs if v and v.dtype in (DType.INT32, DType.INT64))
    return node.op not in ELEMENTWISE | SELECTS and not all(
        is_stored(each) or each in data_inputs(node) for each in is_sizing
    )


def _chosen(op: Patch, condition: Value, first: Value, second: Value) -> Value:
    """A select copies, so an infinity or a NaN in the other branch does not get through."""
    if first is second:
        return first
    is_same = first.static_shape is not None and first.shape == second.shape
    require(is_same, "the branches may give different shapes")
    require(first.quantization == second.quantization, "the branches give different scales")
    if condition.rank != first.rank:  # Android's delegate fails on a SELECT by a computed scalar.
        condition = op.RESHAPE(condition, [1] * (first.rank or 0))
    return op.SELECT_V2(condition, first, second, like=first)
