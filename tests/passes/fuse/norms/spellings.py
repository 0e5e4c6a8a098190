"""Norms as exporters spell them, in parts that combine freely."""

from circlepass.ir import Activation
from tests.support import weights

SHAPE = (2, 3, 8)
GAMMA, BETA = weights(8, seed=1), weights(8, seed=2)
RELU = {"fused_activation_function": Activation.RELU}


def mean(op, x, axes=(-1,)):
    return op.MEAN(x, list(axes), keep_dims=True)


def _moments(op, x, m, average):
    drift = op.SQUARE(average(op.SUB(x, m)))
    return op.SUB(average(op.SQUARED_DIFFERENCE(x, m)), drift, **RELU)


VARIANCES = {
    "moments": _moments,
    "squared_difference": lambda op, x, m, average: average(op.SQUARED_DIFFERENCE(m, x)),
    "square": lambda op, x, m, average: average(op.SQUARE(op.SUB(x, m))),
    "pow": lambda op, x, m, average: average(op.POW(op.ADD(op.NEG(m), x), 2)),
    "one_pass": lambda op, x, m, average: op.MAXIMUM(
        0, op.SUB(average(op.MUL(x, x)), op.MUL(m, m))
    ),
}


def _folded(op, x, m, v, g, b):
    scale = op.MUL(op.RSQRT(v), g)
    return op.ADD(op.MUL(x, scale), op.SUB(b, op.MUL(m, scale)))


def _shifted(op, x, m, v, g, b):
    inverse = op.POW(v, -0.5)
    return op.ADD(b, op.MUL(g, op.ADD(op.MUL(x, inverse), op.SUB(0, op.MUL(inverse, m)))))


TAILS = {
    "folded": _folded,
    "shifted": _shifted,
    "divided": lambda op, x, m, v, g, b: op.ADD(op.DIV(op.MUL(op.SUB(x, m), g), op.SQRT(v)), b),
    "reciprocal": lambda op, x, m, v, g, b: op.ADD(
        op.MUL(op.MUL(op.DIV(1, op.POW(v, 0.5)), op.SUB(x, m)), g), b
    ),
}


def layernorm(
    op, x, variance="moments", tail="folded", axes=(-1,), g=GAMMA, b=BETA, eps=1e-3, average=None
):
    average = average or (lambda value: mean(op, value, axes))
    m = average(x)
    return TAILS[tail](op, x, m, op.ADD(VARIANCES[variance](op, x, m, average), eps), g, b)


def rmsnorm(op, x, axes=(-1,), eps=1e-3):
    return op.DIV(x, op.SQRT(op.ADD(mean(op, op.POW(x, 2), axes), eps)))


def sites(outcome):
    return [(site.kind, site.state) for site in outcome.sites]
