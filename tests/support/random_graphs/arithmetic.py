"""Elementwise operators, alone and as the chains that spell an activation."""

from math import pi, sqrt

import numpy as np

from circlepass.ir import Activation
from tests.support.random_graphs.draft import motif

CLAMP_OPS = ("RELU", "RELU6", "RELU_N1_TO_1")


def step(g, x):
    kind = g.pick("ADD", "ADD", "SUB", "MUL", "MUL", "DIV", "SUB from")
    constant = g.operand(x) if g.chance(0.7) else g.number(g.pick(0.5, 2.0, -1.0, 3.0, 0.3))
    return g.SUB(constant, x) if kind == "SUB from" else g.call(kind, x, constant)


@motif(3)
def steps(g, x):
    for _ in range(g.pick(1, 2, 2, 3, 4)):
        x = step(g, x)
    return x


@motif(3)
def unary(g, x):
    kind = g.pick(*CLAMP_OPS, "ABS", "NEG", "TANH", "LOGISTIC", "HARD_SWISH", "GELU", "ELU", "SIN")
    return g.call(kind, x)


@motif(3)
def join(g, x):
    other = g.pick(x, *(y for y in g.tame if y.shape == x.shape))
    return g.call(g.pick("ADD", "ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"), x, other)


@motif()
def identity(g, x):
    kind, neutral = g.pick(("ADD", 0), ("SUB", 0), ("MUL", 1), ("DIV", 1))
    return g.call(kind, x, g.stored(np.full(g.operand(x).shape, neutral)))


@motif()
def deliberate_rounding(g, x):
    large = g.number(g.pick(2.0**23, 1.5 * 2**23, 2.0**16))
    with g.unspoilt():
        return g.SUB(g.ADD(x, large), large)


@motif()
def division(g, x):
    with g.unspoilt():
        positive = g.ADD(g.ABS(x), g.number(0.5))
        divisor = g.SQRT(positive) if g.chance() else g.MUL(positive, g.operand(x))
    return g.DIV(g.pick(x, g.number(1), g.operand(x)), divisor)


@motif()
def clamp(g, x):
    x = g.MUL(x, g.number(4))
    limits = [
        lambda y: g.MINIMUM(y, g.number(g.pick(6, 6, 6, 5))),
        lambda y: g.RELU(y) if g.chance() else g.MAXIMUM(y, g.number(0)),
    ]
    first, second = g.random.sample(limits, 2)
    return second(first(x))


@motif()
def prelu(g, x):
    if g.chance():
        negative = g.MUL(g.MUL(g.SUB(x, g.ABS(x)), g.operand(x)), g.number(0.5))
    else:
        negative = g.MUL(g.pick(g.RELU(g.NEG(x)), g.MINIMUM(x, g.number(0))), g.operand(x))
    return g.call(g.pick("ADD", "ADD", "SUB"), g.RELU(x), negative)


def product(g, *factors):
    first, second, third = g.random.sample(factors, 3)
    return g.MUL(g.MUL(first, second), third)


@motif()
def hard_swish(g, x):
    gate = g.ADD(x, g.number(3), fused_activation_function=g.pick(0, Activation.RELU6))
    return product(g, x, gate if gate.producer.activation else g.RELU6(gate), g.number(1 / 6))


@motif(2)
def gelu(g, x):
    if g.chance(0.3):
        gate = g.call("CUSTOM:Erf", g.MUL(x, g.number(g.pick(sqrt(0.5), sqrt(0.5), 0.7))))
    else:
        power = g.pick(g.POW(x, g.number(3)), product(g, x, x, x), g.SQUARE(x))
        inner = g.ADD(x, g.MUL(power, g.number(0.044715)))
        gate = g.TANH(g.MUL(inner, g.number(sqrt(2 / pi))))
    gate = g.ADD(gate, g.number(1))
    return product(g, x, gate, g.number(0.5)) if g.chance(0.8) else g.MUL(x, gate)


@motif()
def repeated(g, x):
    """The same operator twice, or two that differ in one option."""
    if g.chance():
        clamps = [g.pick(0, 0, Activation.RELU) for _ in range(2)]
        first, second = (g.MUL(x, g.number(3), fused_activation_function=each) for each in clamps)
    else:
        first, second = (g.SOFTMAX(x, beta=g.pick(1.0, 1.0, 0.5)) for _ in range(2))
    return g.ADD(first, g.TANH(second))


@motif()
def computed_constant(g, x):
    constant = g.operand(x)
    for _ in range(g.pick(1, 2, 3)):
        kind = g.pick("NEG", "TANH", "MUL", "SUB", "RESHAPE")
        if kind == "RESHAPE":
            constant = g.reshape(g.EXPAND_DIMS(constant, 0), constant.shape or [1])
        else:
            constant = g.call(kind, constant, *[g.operand(constant)] * (kind in ("MUL", "SUB")))
    return g.call(g.pick("ADD", "MUL"), x, constant)
