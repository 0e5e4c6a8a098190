"""The rules of interval arithmetic, held against LiteRT."""

from math import inf

import numpy as np
import pytest

from circlepass.ir import Activation
from circlepass.ops import Builder
from circlepass.ops.intervals import Interval, combined, result_range
from tests.ops.test_evaluate import CASES, graph_for
from tests.ops.test_indexing_map import NOT_EVALUATED, computed
from tests.support import tensor


def range_of(value):
    return Interval(value.const.min().item(), value.const.max().item())


def has_a_rule(each):
    """A CAST to integers truncates and wraps, which the rules leave to their caller."""
    (node,) = graph_for(*each.values).nodes
    is_real = node.op != "CAST" or node.output.dtype.is_float
    return is_real and result_range(node, range_of) != Interval()


@pytest.mark.parametrize(
    ("op", "operands", "options"), [*filter(has_a_rule, CASES + NOT_EVALUATED)]
)
def test_the_results_lie_in_the_range(op, operands, options):
    (node,) = graph_for(op, operands, options).nodes
    low, high = result_range(node, range_of).clamped(node.activation)
    for result in computed(op, operands, options):
        slack = 1e-6 if result.dtype.kind == "f" else 0
        assert low - slack <= result.min().item() <= result.max().item() <= high + slack


@pytest.mark.parametrize(
    ("body", "wanted"),
    [
        (lambda op, x: op.MUL(x, x), (0, 9)),
        (lambda op, x: op.MUL(x, [-2, 1]), (-6, 4)),
        (lambda op, x: op.SQUARED_DIFFERENCE(x, 4), (1, 36)),
        (lambda op, x: op.DIV(x, [2, 4]), (-1, 1.5)),
        (lambda op, x: op.DIV(1, x), (-inf, inf)),
        (lambda op, x: op.PRELU(x, np.float32([-2, 0.5])), (-1, 4)),
        (lambda op, x: op.SUM(x, [1]), (-4, 6)),
        (lambda op, x: op.SUM(x, [0]), (-inf, inf)),
        (lambda op, x: op.ARG_MAX(x, 1), (0, 1)),
        (lambda op, x: op.PADV2(x, [[0, 0], [1, 0]], 7.0), (-2, 7)),
    ],
)
def test_a_range_is_no_wider_than_it_must_be(body, wanted):
    x = tensor((-1, 2))
    node = body(Builder(), x).producer
    assert result_range(node, lambda v: Interval(-2, 3) if v is x else range_of(v)) == wanted


def test_infinite_ends():
    assert combined("MUL", Interval(0, inf), Interval(0, 2)) == (0, inf)
    assert combined("ADD", Interval(), Interval()) == Interval()
    assert Interval().clamped(Activation.RELU6) == (0, 6)
