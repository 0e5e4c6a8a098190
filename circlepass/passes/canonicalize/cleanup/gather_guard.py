"""The arithmetic with which exporters let a GATHER take negative indices."""

from circlepass.patterns import Expr, Patch, Pattern, Value, constant, ops, require
from circlepass.rewrite import Numbers, Stage


class GatherGuard(Pattern):
    """Let a GATHER read its indices without the ADD and FLOOR_MOD that wrap them around."""

    name = "remove_gather_guard"
    stage = Stage.SIMPLIFY
    numbers = Numbers.QUANTIZED
    shares = True
    lossy = "indices that are negative or past the end no longer wrap around"

    def pattern(self, table: Expr, i: Expr, a: Expr, b: Expr) -> Expr:
        return ops.GATHER(table, ops.FLOOR_MOD(ops.ADD(i, constant(a)), constant(b)), ...)

    def replacement(self, op: Patch, table: Value, i: Value, a: Value, b: Value) -> Value:
        count = table.shape[op.root.option("axis")] if table.shape else 0
        require(a.scalar == b.scalar == count > 0, "the indices do not wrap at the table's length")
        require(i.shape == op.root.inputs[1].shape, "a constant broadcasts the indices", i)
        return op.clone(op.root, [table, i], like=op.root.output)
