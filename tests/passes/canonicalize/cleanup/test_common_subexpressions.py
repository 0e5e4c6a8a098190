import numpy as np
import pytest

from circlepass.ir import Activation, DType, Quantization, Value
from circlepass.rewrite import Pass, Rule, Stage
from tests.support import SILENT, assert_fires, assert_stays, build, ops_of, run_passes

CSE = "common_subexpression_elimination"


def joined(first, second):
    return build(
        lambda op, x, y: op.CONCATENATION(first(op, x, y), second(op, x, y)), (3, 3), (3, 3)
    )


@pytest.mark.parametrize(
    "twice",
    [
        lambda op, x, _: op.TRANSPOSE(x, [1, 0]),
        lambda op, x, y: op.TANH(
            op.ADD(op.MUL(x, 2), y, fused_activation_function=Activation.RELU)
        ),
        lambda op, x, _: op.call("CUSTOM:FlexErf", x),
        lambda op, x, _: op.MUL(x, op.DEQUANTIZE(np.float16(3))),
        lambda op, x, _: op.node("SPLIT", [0, x], {"num_splits": 3}).outputs[1],
    ],
)
def test_equal_operators_merge(twice):
    once = ops_of(build(twice, (3, 3), (3, 3)))
    assert_fires(joined(twice, twice), CSE, {**once, "CONCATENATION": 1})


def test_the_order_of_commuting_operands_does_not_count():
    data = joined(lambda op, x, y: op.MUL(x, y), lambda op, x, y: op.MUL(y, x))
    assert_fires(data, CSE, {"MUL": 1, "CONCATENATION": 1})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda op, x, y: op.SUB(x, y), lambda op, x, y: op.SUB(y, x)),
        (lambda op, x, y: op.ADD(x, y), lambda op, x, y: op.ADD(x, y, fused_activation_function=1)),
        (lambda op, x, _: op.MUL(x, 0.0), lambda op, x, _: op.MUL(x, -0.0)),
        (lambda op, x, _: op.GELU(x), lambda op, x, _: op.GELU(x, approximate=True)),
        [lambda op, x, _: op.RANDOM_UNIFORM([3, 3], like=x)] * 2,
        [lambda op, x, _: op.call("CUSTOM:Noise", x, like=x)] * 2,
    ],
)
def test_operators_that_may_differ_stay(first, second):
    assert_stays(joined(first, second), CSE, SILENT)


def test_reads_of_a_variable_stay():
    state = Value(DType.FLOAT32, (3, 3), is_variable=True)
    assert_stays(joined(*[lambda op, *_: op.NEG(state)] * 2), CSE, SILENT)


def test_the_quantized_dimension_counts():
    def body(op, x):
        results = [Value(DType.INT8, (2, 2), None, Quantization.of([1, 2], 0, a)) for a in (0, 1)]
        return [op.DEQUANTIZE(op.QUANTIZE(x, like=each)) for each in results]

    assert_stays(build(body, (2, 2)), CSE, SILENT)


def test_two_outputs_stay_two_tensors():
    data = build(lambda op, x: (op.TANH(x), op.TANH(x), op.TANH(x)), (-1, 3))
    assert_fires(data, CSE, {"TANH": 1, "RESHAPE": 2}, target="litert")
    assert_stays(data, CSE, "another order")


def test_an_output_and_an_inner_value_merge():
    data = build(lambda op, x: (op.NEG(op.TANH(x)), op.TANH(x)), (2, 3))
    assert_fires(data, CSE, {"TANH": 1, "NEG": 1})


def test_the_work_is_linear_in_the_users_of_a_value():
    visits = []

    class Count(Rule):
        roots, stage = ("MUL",), Stage.PREPARE

        def rewrite(self, op, node):
            visits.append(node)

    def body(op, x):
        total = x
        for number in range(500):
            total = op.ADD(total, op.MUL(op.TANH(x), number))
        return total

    after, _ = run_passes(build(body, (2,)), [CSE, Pass("count", "", Count)])
    assert ops_of(after)["TANH"] == 1
    assert len(visits) < 5 * 500
