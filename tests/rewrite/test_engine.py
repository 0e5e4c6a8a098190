"""The guards, tried with rules that check nothing themselves."""

import numpy as np
import pytest

import circlepass
from circlepass.formats import load
from circlepass.ir import Activation, DType, Value
from circlepass.patterns import Pattern, constant, ops, tanh
from circlepass.rewrite import Numbers, Pass, Rule
from circlepass.rewrite.engine import Settings, rewrite
from circlepass.rewrite.guards.structure import require_unshared
from circlepass.rewrite.registry import select
from circlepass.targets import named_target
from tests.support import (
    assert_fires,
    assert_stays,
    build,
    ops_of,
    run_passes,
    samples,
    tensor,
    weights,
)
from tests.support.models import graph_of

SHAPE = (2, 4)


class DropRoundTrip(Pattern):
    def pattern(self, x, c):
        return ops.SUB(ops.ADD(x, constant(c)), c)

    def replacement(self, op, x):
        return x


def round_trip(op, x, c=1.5, **options):
    c = op.constant(c, x.dtype, x.quantization)
    inner = op.ADD(x, c, like=x if x.quantization else None, **options)
    return op.SUB(inner, c, like=x if x.quantization else None), inner


def test_a_rule_fires_and_the_output_keeps_its_name():
    data = build(lambda op, x: round_trip(op, op.TANH(x))[0], SHAPE)
    assert_fires(data, [DropRoundTrip], {"TANH": 1})


def on_a_variable(op, x):
    return op.ADD(x, round_trip(op, Value(DType.FLOAT32, SHAPE, is_variable=True))[0])


REFUSALS = {
    "has a fused RELU": lambda op, x: op.ABS(
        round_trip(op, x, fused_activation_function=Activation.RELU)[0]
    ),
    "also used elsewhere": lambda op, x: op.MUL(*round_trip(op, x)),
    "also a graph output": lambda op, x: round_trip(op, op.ABS(x)),
    "shape would change": lambda op, x: op.ABS(round_trip(op, x, weights(3, 1, 1))[0]),
    "needs an operator of its own": lambda op, x: round_trip(op, x)[0],
    "int32, not float32": lambda op, x: op.ABS(
        round_trip(op, op.CAST(x, out_data_type=DType.INT32), 1)[0]
    ),
    "state or side effects": on_a_variable,
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_the_guards_refuse_and_say_why(reason):
    assert_stays(build(REFUSALS[reason], SHAPE), [DropRoundTrip], reason)


class Careless(Rule):
    roots = ("MUL",)
    numbers = Numbers.EXACT

    def __init__(self, replacement):
        self.replacement = replacement

    def rewrite(self, op, node):
        return self.replacement(op, *node.inputs)


@pytest.mark.parametrize(
    ("reason", "replacement"),
    [
        ("ignores this value", lambda op, a, b: op.SQUARE(a)),
        ("type would change", lambda op, a, b: op.LESS(a, b)),
        ("exists only in Circle", lambda op, a, b: op.ROPE(a, b, b)),
        ("does not fit", lambda op, a, b: op.ADD(op.ADD(a, b), weights(7))),
        ("bytes to the file", lambda op, a, b: op.ADD(op.ADD(a, b), op.SUM(weights(1 << 14), [0]))),
    ],
)
def test_a_careless_replacement_is_refused(reason, replacement):
    data = build(lambda op, a, b: op.MUL(a, b), SHAPE, SHAPE)
    assert_stays(data, [Careless(replacement)], reason)


class Everywhere(Rule):
    """Answers for types itself, so that the guards behind that one are reached."""

    numbers = Numbers.QUANTIZED

    def __init__(self, root, replacement, **flags):
        self.roots, self.rewrite = (root,), replacement
        vars(self).update(flags)


def again(op, node):
    return op.clone(node, like=node.output)


def as_ones(op, node):
    op.stop_at(*node.inputs)
    return op.constant(np.ones(node.output.shape, np.float32))


def in_a_branch(op, x):
    body = graph_of(lambda op, x: op.SIGN(x), SHAPE)
    return op.IF(op.constant(True), x, like=x, then_subgraph=body, else_subgraph=body)


def of_unknown_shape(op, x):
    unknown = Value(DType.FLOAT32, None)
    x = op.call("CUSTOM:Unknown", x, like=unknown)
    return op.call("CUSTOM:Unknown", op.ADD(x, np.zeros((3, 1, 1)), like=unknown), like=unknown)


def declared_dynamic(op, x):
    result = op.SIGN(x)
    result.shape = (-1, 4)
    return result


def both_as_one(op, node):
    half = op.SLICE(node.inputs[1], [0, 0], [1, 4])
    for result in node.outputs:
        op.replace(result, half)


def stopping(replacement):
    return lambda op, node: op.stop_at(*node.inputs) or replacement(op, node)


@pytest.mark.parametrize(
    ("reason", "body", "rule"),
    [
        (
            "runtimes disagree",
            lambda op, x: op.ADD(x, x, fused_activation_function=Activation.TANH),
            Everywhere("ADD", again),
        ),
        (
            "special layout",
            lambda op, x: op.FULLY_CONNECTED(x, weights(4, 4), None, weights_format=1),
            Everywhere("FULLY_CONNECTED", again),
        ),
        (
            "reads the value that it replaces",
            lambda op, x: op.ABS(x),
            Everywhere("ABS", stopping(lambda op, node: op.RELU(node.output))),
        ),
        (
            "quantization would change",
            lambda op, x: op.QUANTIZE(x, like=tensor(SHAPE, DType.INT8, 0.1)),
            Everywhere("QUANTIZE", lambda op, n: op.clone(n, like=tensor(SHAPE, DType.INT8, 0.2))),
        ),
        (
            "a constant may broadcast it",
            of_unknown_shape,
            Everywhere("ADD", lambda op, node: node.inputs[0]),
        ),
        ("declared with another shape", declared_dynamic, Everywhere("SIGN", as_ones)),
        ("a subgraph's output", in_a_branch, Everywhere("SIGN", as_ones)),
        (
            "needs an operator of its own",
            lambda op, x: op.SIGN(x),
            Everywhere("SIGN", stopping(lambda op, _: op.DEQUANTIZE(np.ones(SHAPE, np.float16)))),
        ),
        (
            "needs an operator of its own",
            lambda op, x: (y := op.ABS(x), op.RELU(y)),
            Everywhere("RELU", lambda op, node: node.inputs[0]),
        ),
        (
            "needs an operator of its own",
            lambda op, x: op.node("SPLIT", [0, x], {"num_splits": 2}).outputs,
            Everywhere("SPLIT", both_as_one),
        ),
    ],
)
def test_a_rule_that_answers_for_types_is_still_guarded(reason, body, rule):
    assert_stays(build(body, SHAPE), [rule], reason, target="litert")


def test_a_constant_that_cannot_be_read_is_not_touched():
    model = load(build(lambda op, x: op.ADD(x, weights(4)), SHAPE))
    model.main.nodes[0].inputs[1].opaque = True
    outcome = rewrite(model, [Pass.of(Everywhere("ADD", again))], Settings(named_target("litert")))
    assert "compressed or stored in another file" in outcome.misses[0].miss.reason


def test_only_a_named_pass_spends_more_operators_than_were_saved():
    data = build(lambda op, x: op.ABS(x), SHAPE)
    rule = Everywhere("ABS", lambda op, n: op.MAXIMUM(*n.inputs, op.NEG(*n.inputs)))
    assert_stays(data, [Pass.of(rule).as_default()], "has more operators")
    assert_fires(data, [rule], {"MAXIMUM": 1, "NEG": 1})


def test_a_rule_can_ask_early_whether_a_value_is_shared():
    rule = Everywhere("ABS", lambda op, node: require_unshared(node.inputs[0]))
    assert_stays(build(lambda op, x: op.ADD(x, op.ABS(x)), SHAPE), [rule], "also used elsewhere")


def test_onert_gets_no_reader_of_a_graph_output():
    data = build(lambda op, x: (op.TANH(x), op.ABS(op.TANH(x))), SHAPE, format="circle")
    assert_stays(data, "common_subexpression_elimination", "on a graph output, which it overwrites")
    assert_fires(data, "common_subexpression_elimination", target="litert")


@pytest.mark.parametrize("readers", [1, 40])
def test_onert_gets_no_graph_output_that_others_read(readers):
    def body(op, x):
        y = op.ABS(x)
        return op.RELU(y), *(op.ADD(y, number) for number in range(readers))

    rule = Everywhere("RELU", lambda op, node: node.inputs[0])
    assert_stays(build(body, SHAPE, format="circle"), [rule], "which it overwrites")


def test_quantized_arithmetic_is_not_touched():
    codes = tensor(SHAPE, DType.INT8, scale=0.1)
    data = build(lambda op, a, b: op.MUL(a, b, like=a), codes, codes)
    assert_stays(data, [Careless(lambda op, a, b: op.ADD(a, b))], "quantized")


def test_a_formula_may_fork_at_a_function_of_its_argument():
    def cubic(op, x):
        return op.ADD(op.MUL(op.ADD(op.MUL(op.MUL(x, x), 2), 1), x), 3)

    class Nested(Pattern):
        def pattern(self, x):
            y = 2 * x**3 + x + 3
            return y * (1 + tanh(y))

        def replacement(self, op, x):
            y = cubic(op, x)
            return op.MUL(op.MUL(y, op.LOGISTIC(op.ADD(y, y))), 2)

    def body(op, x):
        y = cubic(op, x)
        return op.ADD(y, op.MUL(y, op.TANH(y)))

    assert "TANH" not in ops_of(assert_fires(build(body, SHAPE), [Nested]))


def test_the_target_limits_what_is_emitted():
    assert_stays(samples.gelu_model(), "fuse_gelu", "GELU", target="micro")


def test_a_new_node_takes_the_origins_of_those_that_it_replaces():
    model = load(samples.gelu_model(count=1))
    rewrite(model, select(["fuse_gelu"], named_target("litert")), Settings(named_target("litert")))
    assert [node.origins for node in model.nodes()] == [(0,), (1, 2, 3, 4, 5), (6,)]


def test_a_named_pass_leaves_other_dead_code_and_side_effects_in_order():
    def body(op, x):
        handle = op.VAR_HANDLE(shared_name="v", like=tensor([], DType.RESOURCE))
        op.node("ASSIGN_VARIABLE", [handle, samples.gelu_chain(op, x)], like=[])
        op.ABS(x)
        return op.READ_VARIABLE(handle, like=x)

    after = assert_fires(build(body, SHAPE), "fuse_gelu")
    order = [node.op for node in load(after).nodes()]
    assert order == ["VAR_HANDLE", "GELU", "ASSIGN_VARIABLE", "ABS", "READ_VARIABLE"]


def test_rules_that_undo_each_other_are_reported():
    data = build(lambda op, a, b: op.MUL(a, b), SHAPE, SHAPE)
    with pytest.raises(circlepass.PassError, match="keep firing: careless"):
        run_passes(data, [Careless(lambda op, a, b: op.MUL(b, a))])


def test_a_rule_that_raises_is_requested():
    data = build(lambda op, a, b: op.MUL(a, b), SHAPE, SHAPE)
    with pytest.raises(circlepass.PassError, match=r"careless failed at MUL 'y0': Zero"):
        run_passes(data, [Careless(lambda op, a, b: 1 / 0)])


def test_an_inconsistent_graph_is_left_alone():
    model = load(samples.gelu_model())
    model.main.inputs[0].resize((3, 7))
    result = circlepass.optimize(model)
    assert "fuse_gelu" not in result.report.rewrites_by_pass
    assert "Subgraph 0 was left as it is" in result.report.notes[0]


class Counting(DropRoundTrip):
    attempts = 0

    def patches(self, context, node):
        self.attempts += 1
        return super().patches(context, node)


def deep(op, x, size):
    for _ in range(size):
        x = round_trip(op, x)[0]
    return op.ABS(x)


def wide(op, x, size):
    return [op.ABS(round_trip(op, x)[0]) for _ in range(size)]


@pytest.mark.parametrize("shape", [deep, wide])
def test_the_work_grows_in_step_with_the_graph(shape):
    rule, size = Counting(), 1500
    _, outcome = run_passes(build(lambda op, x: shape(op, x, size), SHAPE), [rule])
    assert len(outcome.rewrites) == size
    assert rule.attempts <= 2 * size


def test_new_dynamic_tensors_get_placeholder_sizes_that_fit():
    def body(op, x):
        return op.MUL(*[op.RESHAPE(x, [-1, 2])] * 2)

    after = assert_fires(build(body, (-1, 8)), [Careless(lambda op, a, b: op.ABS(op.SQUARE(a)))])
    stored = load(after).main.nodes[1].output.carried["stored_shape"]
    np.testing.assert_equal(stored, {"shape": (4, 2), "shape_signature": (-1, 2)})
