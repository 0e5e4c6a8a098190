"""Activations without EXP, whose results span more than any integer type can hold."""

from __future__ import annotations

from collections.abc import Iterable

from circlepass.ops import ELEMENTWISE
from circlepass.patterns import (
    Expr,
    Node,
    Patch,
    Pattern,
    Value,
    absolute,
    exp,
    log,
    minimum,
    ops,
    relu,
    tanh,
)
from circlepass.rewrite import MatchFailure, Pass, Stage
from circlepass.rewrite.patch import Context
from circlepass.rewrite.region import Region

_LONGEST_CHAIN = 6


class _Bounded(Pattern):
    """It applies only to a chain with an EXP, and so never to its own form."""

    def patches(self, context: Context, node: Node) -> Iterable[Patch | MatchFailure]:
        if not _follows_exp(node) or context.remembered(_is_quantized_already):
            return
        for each in super().patches(context, node):
            if isinstance(each, MatchFailure) or any(n.op == "EXP" for n in Region(each).nodes):
                yield each


def _is_quantized_already(context: Context) -> bool:
    return any(value.is_quantized for node in context.graph.nodes for value in node.outputs)


def _follows_exp(node: Node) -> bool:
    steps = {node}
    for _ in range(_LONGEST_CHAIN):
        steps = {made for n in steps for v in n.inputs if (made := v.made_by(*ELEMENTWISE))}
        if any(each.op == "EXP" for each in steps):
            return True
    return False


class Sigmoid(_Bounded):
    label = "a sigmoid"

    def pattern(self, top: Expr, x: Expr) -> Expr:
        return ops.DIV(top, ops.ADD(ops.EXP(x), 1))

    def replacement(self, op: Patch, top: Value, x: Value) -> Value:
        negation = x.made_by("NEG")
        gate = op.LOGISTIC(negation.inputs[0] if negation else op.MUL(x, -1))
        return op.activated(op.MUL(top, gate))


class Odds(_Bounded):
    label = "a sigmoid"

    def pattern(self, x: Expr) -> Expr:
        power = ops.EXP(x)
        return ops.DIV(power, ops.ADD(power, 1))

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.activated(op.LOGISTIC(x))


class Elu(_Bounded):
    label = "ELU"

    def pattern(self, x: Expr) -> Expr:
        return relu(x) + exp(minimum(x, 0)) - 1

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.ELU(x)


class MishGate(_Bounded):
    """With p = sigmoid(x) and n = p * (2 - p), tanh(softplus(x)) is n / (2 - n)."""

    label = "Mish"
    stage = Stage.PREPARE  # It is longer than the chain, and has to come before the softplus.

    def pattern(self, x: Expr) -> Expr:
        return tanh(log(1 + exp(x)))

    def replacement(self, op: Patch, x: Value) -> Value:
        p = op.LOGISTIC(x)
        n = op.MUL(p, op.SUB(2, p))
        root = op.RSQRT(op.SUB(2, n))  # Small NPUs cannot divide.
        return op.MUL(n, op.MUL(root, root))


class Softplus(_Bounded):
    """The LOG that is left takes only numbers from 0.5 to 1."""

    label = "softplus"
    stage = Stage.LOWER  # It is longer too, and may be part of a Mish or of the form below.

    def pattern(self, x: Expr) -> Expr:
        return log(1 + exp(x))

    def replacement(self, op: Patch, x: Value) -> Value:
        return op.SUB(op.RELU(x), op.LOG(op.LOGISTIC(op.ABS(x))))


class GuardedSoftplus(Softplus):
    """This is PyTorch's spelling, which gives x itself above a threshold."""

    stage = Stage.SIMPLIFY

    def pattern(self, x: Expr) -> Expr:
        return relu(x) + log(1 + exp(-absolute(x)))


PASSES = [
    Pass(
        "remove_exp_from_activations",
        "Compute a sigmoid, SiLU, ELU, Mish or softplus without EXP, which does not quantize.",
        *(Odds, Sigmoid, Elu, MishGate, Softplus, GuardedSoftplus),
    )
]
