"""Float operators that a quantizer or a small NPU would leave in float, in those that both take."""

from __future__ import annotations

from circlepass.analysis.ranges import lower_bound
from circlepass.ops import padded
from circlepass.patterns import Expr, Node, Patch, Value, ops, require
from circlepass.rewrite import Lowering, Numbers, Pass
from circlepass.rewrite.workaround import Workaround


class Square(Lowering):
    def pattern(self, x: Expr) -> Expr:
        return ops.SQUARE(x)

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.MUL(x, x)


class Negation(Lowering):
    def pattern(self, x: Expr) -> Expr:
        return ops.NEG(x)

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.MUL(x, -1)


class Minimum(Lowering):
    def pattern(self, x: Expr, y: Expr) -> Expr:
        return ops.MINIMUM(x, y)

    def replacement(self, op: Patch, x: Value, y: Value) -> Value:
        return _negated(op, op.MAXIMUM(_negated(op, x), _negated(op, y)))


class FloorAtFullRank(Workaround):
    roots = ("MAXIMUM",)
    numbers = Numbers.FLOAT

    def lower(self, op: Patch, node: Node) -> Value | None:
        if not any(each.is_const for each in node.inputs):
            return None
        rank = node.output.rank or 0
        operands = [
            each if (numbers := each.const) is None else numbers.reshape(padded(each.shape, rank))
            for each in node.inputs
        ]
        return op.clone(node, operands)


class Largest(Lowering):
    def pattern(self, x: Expr, axes: Expr) -> Expr:
        return ops.REDUCE_MAX(x, axes).named("node")

    def replacement(self, op: Patch, x: Value, axes: Value, node: Node) -> Value:
        keep_dims = node.option("keep_dims")
        return _negated(op, op.REDUCE_MIN(_negated(op, x), axes, keep_dims=keep_dims))


class Quotient(Lowering):
    def pattern(self, x: Expr, y: Expr) -> Expr:
        return ops.DIV(x, y).named("node")

    def replacement(self, op: Patch, x: Value, y: Value) -> Value:
        if (divisors := y.const) is not None:
            sizes = abs(divisors)
            require(((sizes > 1e-30) & (sizes < 1e30)).all(), "the divisor has no reciprocal", y)
            return op.activated(op.MUL(x, 1 / divisors))
        require(lower_bound(y) > 1e-30, "nothing proves that the divisor is positive", y)
        root = op.RSQRT(y)
        return op.activated(op.MUL(x, op.MUL(root, root)))


def _negated(op: Patch, x: Value) -> Value:
    return op.MUL(x, -1) if (numbers := x.const) is None else op.constant(-numbers)


PASSES = [
    Pass(
        "decompose_for_quantizers",
        "Lower a float SQUARE, NEG, MINIMUM, REDUCE_MAX or DIV to operators that quantize, and "
        "give a MAXIMUM's constant the rank that quantizers need.",
        *(Square, Negation, Minimum, FloorAtFullRank, Largest, Quotient),
    )
]
