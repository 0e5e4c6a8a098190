import pytest

from circlepass.analysis.algebra import Polynomial, expand
from circlepass.ir import Activation
from circlepass.match.expressions import Var
from circlepass.match.matcher import Match, matches
from circlepass.patterns import constant, fill, ops, tanh
from tests.support import weights
from tests.support.models import graph_of

x, y, z = Var("x"), Var("y"), Var("z")


def bindings(pattern, body, count=2):
    """The names of the tensors that each match binds."""
    (output,) = graph_of(body, *[(4,)] * count).outputs
    found = matches(pattern, output, Match())
    return [
        {key: getattr(item, "name", item) for key, item in each.bound.items()} for each in found
    ]


def test_fill_takes_commutative_inputs_in_either_order():
    graph = graph_of(lambda op, a: [op.MUL(2, op.TANH(a)), op.SUB(2, op.TANH(a))], (4,))
    product, difference = (output.producer for output in graph.outputs)
    slots = fill(ops.TANH, constant())
    assert [list(each) for each in slots.with_commutative_args_of(product)] == [
        product.inputs[::-1]
    ]
    assert not list(slots.with_args_of(product))
    assert not list(slots.with_commutative_args_of(difference))


def test_matching_backtracks_until_a_repeated_name_agrees():
    pattern = ops.MAXIMUM(ops.MINIMUM(x, y), ops.TANH(x))
    assert bindings(pattern, lambda op, a, b: op.MAXIMUM(op.TANH(b), op.MINIMUM(a, b))) == [
        {"x": "x1", "y": "x0"}
    ]
    assert not bindings(pattern, lambda op, a, b: op.MAXIMUM(op.TANH(b), op.MINIMUM(a, a)))


@pytest.mark.parametrize(
    "body",
    [
        lambda op, a, b: op.MUL(op.ADD(a, b), op.SUB(a, b)),
        lambda op, a, b: op.SUB(op.SQUARE(a), op.POW(b, 2)),
        lambda op, a, b: op.DIV(
            op.ADD(op.MUL(op.NEG(b), op.MUL(b, 2)), op.MUL(op.ADD(a, a), a)), 2
        ),
    ],
)
def test_arithmetic_matches_in_any_order_grouping_and_distribution(body):
    assert bindings(x**2 - y**2, body) == [{"x": "x0", "y": "x1"}]


def test_a_variable_can_stand_for_arithmetic_or_a_constant():
    def body(op, a, b):
        return op.ADD(op.MUL(op.TANH(op.MUL(a, b)), weights(4)), 1)

    (found,) = bindings(tanh(x) * constant(y) + 1, body)
    assert found == {"x": "t2", "y": "t4"}


def test_a_round_coefficient_must_be_exact():
    assert not bindings(x * y + 1, lambda op, a, b: op.ADD(op.MUL(a, b), 1.00001))
    assert bindings(x * y + 1 / 3, lambda op, a, b: op.ADD(op.MUL(a, b), 0.33333))


def test_rounding_on_purpose_is_no_algebra():
    assert not bindings(x * y + 1, lambda op, a, b: op.SUB(op.ADD(op.MUL(a, b), 2**23), 2**23 - 1))


def test_options_that_a_pattern_does_not_name_must_be_unset():
    def body(op, a):
        return op.SOFTMAX(a, beta=2.0)

    assert not bindings(ops.SOFTMAX(x), body, 1)
    assert bindings(ops.SOFTMAX(x, beta=2.0), body, 1)
    assert bindings(ops.SOFTMAX(x).named("node"), body, 1)[0]["node"].option("beta") == 2
    assert not bindings(ops.GELU(x, approximate=True), lambda op, a: op.GELU(a), 1)


def test_either():
    assert bindings(ops.ABS(x) | ops.NEG(x), lambda op, a: op.NEG(a), 1) == [{"x": "x0"}]


def test_the_algebraic_view_stops_at_atoms_and_is_bounded():
    def body(op, a):
        clipped = op.ADD(a, 1, fused_activation_function=Activation.RELU)
        return op.SQUARED_DIFFERENCE(clipped, 3), op.POW(op.POW(a, 4), 4), clipped

    square, steep, clipped = graph_of(body, (4,)).outputs
    atom = Polynomial.atom(clipped)
    assert expand(square, lambda value: value is clipped) == (atom - Polynomial.number(3)) ** 2
    assert expand(steep, lambda _: False) is None
