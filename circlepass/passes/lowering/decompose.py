"""Operators that have a short exact definition in plainer ones."""

from circlepass.ir import DType, Node, Value
from circlepass.rewrite import Pass, Patch, Rule, Stage

_MAX_EXPONENT = 16


class _Definition(Rule):
    stage = Stage.LOWER

    def define(self, op: Patch, node: Node, x: Value) -> Value | None:
        raise NotImplementedError

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        x = node.inputs[0]
        return self.define(op, node, x) if x.dtype is DType.FLOAT32 else None


class HardSwish(_Definition):
    roots = removes = ("HARD_SWISH",)

    def define(self, op: Patch, node: Node, x: Value) -> Value:
        return op.MUL(x, op.MUL(op.RELU6(op.ADD(x, 3)), 1 / 6))


class Softmax(_Definition):
    roots = removes = ("SOFTMAX",)

    def define(self, op: Patch, node: Node, x: Value) -> Value:
        shifted = op.SUB(x, op.REDUCE_MAX(x, [-1], keep_dims=True))
        beta = node.option("beta")
        powers = op.EXP(shifted if beta == 1 else op.MUL(shifted, beta))
        return op.DIV(powers, op.SUM(powers, [-1], keep_dims=True))


class SmallPower(_Definition):
    roots = ("POW",)
    removes = roots

    def define(self, op: Patch, node: Node, x: Value) -> Value | None:
        exponent = node.inputs[1].scalar
        if not exponent or not abs(exponent) <= _MAX_EXPONENT or exponent % 0.5:
            return None
        if exponent == 1:
            return op.MUL(x, 1)
        result = op.SQRT(x) if exponent % 1 else None
        square, whole = x, int(abs(exponent))
        while whole:
            if whole & 1:
                result = square if result is None else op.MUL(result, square)
            square, whole = op.MUL(square, square), whole >> 1
        return result if exponent > 0 else op.DIV(1, result)


class EmbeddingLookup(Rule):
    roots = removes = ("EMBEDDING_LOOKUP",)
    stage = Stage.LOWER

    def rewrite(self, op: Patch, node: Node) -> Value | None:
        ids, table = node.inputs
        is_plain = table.dtype is DType.FLOAT32 and ids.rank == 1
        return op.GATHER(table, ids, like=node.output) if is_plain else None


PASSES = [
    Pass(
        "decompose_hardswish",
        "Spell a float HARD_SWISH as x * (RELU6(x + 3) * 1/6).",
        HardSwish,
        suits=lambda target: not target.has("HARD_SWISH"),
    ),
    Pass(
        "decompose_softmax",
        "Spell a float SOFTMAX with REDUCE_MAX, EXP, SUM and DIV.",
        Softmax,
    ),
    Pass(
        "decompose_pow",
        "Spell a float POW by a whole or half number, up to 16, with MUL, SQRT and DIV.",
        SmallPower,
        suits=lambda target: not target.has("POW"),
    ),
    Pass(
        "replace_embedding_lookup_with_gather",
        "Turn an EMBEDDING_LOOKUP in a float table into GATHER.",
        EmbeddingLookup,
        suits=lambda target: not target.has("EMBEDDING_LOOKUP"),
    ),
]
