"""What a pattern can say, through the public interface."""

import numpy as np
import pytest

import circlepass
from circlepass import PassError
from circlepass.patterns import Pattern, factor, ops, relu, require, shared, tanh, viewed
from circlepass.report.text import near_miss_text
from circlepass.rewrite import Rule
from circlepass.rewrite.registry import builtin_passes
from tests.support import assert_fires, assert_stays, build, weights
from tests.support.command import invoke

SHAPE = (2, 8)


def rule(pattern, replacement):
    members = {"pattern": staticmethod(pattern), "replacement": staticmethod(replacement)}
    return [type("Own", (Pattern,), members)]


@pytest.mark.parametrize("count", [0, 1, 2])
def test_through_views(count):
    def body(op, x):
        y = op.NEG(x)
        for shape in ([16], [4, 4])[:count]:
            y = op.RESHAPE(y, shape)
        return op.ABS(y)

    passes = rule(
        lambda x: ops.ABS(viewed(ops.NEG(x))),
        lambda op, x: op.RESHAPE(op.ABS(x), op.root.output.shape),
    )
    assert_fires(build(body, SHAPE), passes, {"ABS": 1, "RESHAPE": 1})


def test_a_transpose_is_no_view():
    passes = rule(lambda x: ops.ABS(viewed(ops.NEG(x))), lambda op, x: op.ABS(x))
    data = build(lambda op, x: op.ABS(op.TRANSPOSE(op.NEG(x), [1, 0])), (4, 4))
    assert not circlepass.optimize(data, passes, explain=True).report.near_misses
    assert not circlepass.optimize(data, passes).report.changed


@pytest.mark.parametrize(
    "narrowed",
    [
        lambda x: x.where(lambda value: value.rank == 2, "the rank is not 2"),
        lambda x: x.where(reason="the rank is not 2", rank=2, dtype="FLOAT32"),
    ],
)
def test_predicates(narrowed):
    passes = rule(lambda x: ops.ABS(ops.NEG(narrowed(x))), lambda op, x: op.ABS(x))
    assert_fires(build(lambda op, x: op.ABS(op.NEG(x)), SHAPE), passes, {"ABS": 1})
    assert_stays(build(lambda op, x: op.ABS(op.NEG(x)), (8,)), passes, "the rank is not 2")


def test_swapped_halves_are_told_apart():
    def pattern(x):
        halves = ops.SPLIT(1, x, num_splits=2)
        return ops.CONCATENATION(halves[0], halves[1], axis=1)

    def joined(step):
        def body(op, x):
            halves = op.node("SPLIT", [1, op.SIN(x)], {"num_splits": 2}).outputs
            return op.COS(op.CONCATENATION(*halves[::step], axis=1))

        return build(body, SHAPE)

    passes = rule(pattern, lambda op, x: x)
    assert_fires(joined(1), passes, {"SIN": 1, "COS": 1})
    assert not circlepass.optimize(joined(-1), passes).report.changed


def test_the_second_result_can_be_replaced():
    passes = rule(
        lambda x: ops.SPLIT(1, x, num_splits=2)[1], lambda op, x: op.SLICE(x, [0, 4], [2, 4])
    )
    data = build(
        lambda op, x: op.ABS(op.node("SPLIT", [1, x], {"num_splits": 2}).outputs[1]), SHAPE
    )
    assert_fires(data, passes, {"SLICE": 1, "ABS": 1})


def test_an_inner_value_may_be_shared_only_where_the_pattern_says_so():
    data = build(lambda op, x: (op.ABS(y := op.NEG(x)), op.SIN(y)), SHAPE)
    assert_stays(data, rule(lambda x: ops.ABS(ops.NEG(x)), lambda op, x: op.ABS(x)), "elsewhere")
    passes = rule(lambda x: ops.ABS(shared(ops.NEG(x))), lambda op, x: op.ABS(x))
    assert_fires(data, passes, {"ABS": 1, "NEG": 1, "SIN": 1})


SCALED = rule(
    lambda x, y, k: factor(k) * (tanh(x) + y),
    lambda op, x, y, k: (
        op.MUL(op.ADD(op.TANH(x), y), k) if op.root.op == "ADD" and k.size > 1 else None
    ),
)


def test_a_factor_merges_constants_of_any_shape():
    def body(op, x, y, other):
        first = op.DIV(op.MUL(op.MUL(op.TANH(x), weights(8)), 3), weights(2, 1))
        return op.ADD(first, op.MUL(y, other * weights(8) / weights(2, 1)))

    right, wrong = (build(lambda op, x, y, n=n: body(op, x, y, n), SHAPE, SHAPE) for n in (3, 4))
    assert_fires(right, SCALED, {"TANH": 1, "ADD": 1, "MUL": 1})
    assert not circlepass.optimize(wrong, SCALED).report.changed


def test_factors_that_could_overflow_are_not_merged():
    def body(op, x, y):
        return op.ADD(op.MUL(op.MUL(op.TANH(x), 2.0**100), 2.0**-99), op.MUL(y, 2))

    assert_stays(build(body, SHAPE, SHAPE), SCALED, "so large or small")


def test_a_fused_relu_is_not_looked_through_beside_itself():
    passes = rule(lambda x, y: ops.MAXIMUM(relu(x * y), -(-x * y)), lambda op, x, y: op.ABS(x))
    data = build(
        lambda op, x, y: op.MAXIMUM(*[op.MUL(x, y, fused_activation_function=1)] * 2), SHAPE, SHAPE
    )
    assert not circlepass.optimize(data, passes).report.changed


def test_further_inputs_and_options():
    data = build(lambda op, x: op.NEG(op.MEAN(op.NEG(x), [1], keep_dims=True)), SHAPE)
    passes = rule(
        lambda x: ops.NEG(ops.MEAN(ops.NEG(x), ...).named("mean")),
        lambda op, x, mean: op.clone(mean, [x, mean.inputs[1]]),
    )
    assert_fires(data, passes, {"MEAN": 1})


def test_another_option_is_a_near_miss():
    passes = rule(lambda x: ops.LOG(ops.SOFTMAX(x)), lambda op, x: op.LOG_SOFTMAX(x))
    data = build(lambda op, x: op.LOG(op.SOFTMAX(x, beta=2.0)), SHAPE)
    assert_stays(data, passes, "beta is 2.0, the pattern needs 1.0")


def same(op, x):
    return op.ABS(x)


def misspelt_operator(op, x):
    return op.TAHN(x)


def misspelt_option(op, x):
    return op.GELU(x, aproximate=True)


@pytest.mark.parametrize(
    ("pattern", "replacement", "hint"),
    [
        (lambda x: ops.TAHN(x), same, "TANH"),
        (lambda x: ops.ABS(ops("SOFTMAXX", "ABS")(x)), same, "SOFTMAX"),
        (lambda x: ops.SOFTMAX(x, betta=1.0), same, "beta"),
        (lambda x: ops.ABS(x.where(rnak=2)), same, "rank"),
        (lambda x: ops.ABS(x.where(dtype="flaot32")), same, "float32"),
        (lambda x: ops.ABS(x), misspelt_operator, "TANH"),
        (lambda x: ops.ABS(x), misspelt_option, "approximate"),
    ],
)
def test_a_misspelling_is_an_error_with_a_suggestion(pattern, replacement, hint):
    with pytest.raises(PassError, match=f"did you mean {hint}"):
        circlepass.optimize(build(lambda op, x: op.SIN(x), SHAPE), rule(pattern, replacement))


@pytest.mark.parametrize("entry", builtin_passes().values(), ids=repr)
def test_built_in_passes_are_well_defined(entry):
    rules = [step for step in entry.steps if isinstance(step, Rule)]
    assert [step.check_definition() for step in rules] == [None] * len(rules)


def test_explain_counts_repeats_in_a_line_that_fits(tmp_path):
    def body(op, x):
        for _ in range(3):
            scaled = op.MUL(x, np.float32(0.7))
            scaled.name = "model/layer;" * 70 + f"mul_{len(op.nodes)}"
            x = op.MUL(op.MUL(x, op.ADD(op.call("CUSTOM:Erf", scaled), 1)), 0.5)
        return x

    (path := tmp_path / "in").write_bytes(build(body, SHAPE))
    line, _ = invoke("run", path, "--check", "--explain", "--pass", "fuse_gelu").stdout.splitlines()
    assert line.endswith("mul_1 and 2 more: the constant is 0.70, GELU needs 0.7071")
    assert len(line) <= 100


def test_a_long_reason_goes_below_and_loses_no_word():
    reason = " ".join(["a word"] * 20)

    def replacement(op, x):
        require(False, reason)

    data = build(lambda op, x: op.SIN(x), SHAPE)
    refuser = rule(lambda x: ops.SIN(x), replacement)
    report = circlepass.optimize(data, refuser, explain=True).report
    head, *below = (each.plain for each in near_miss_text(report))
    assert head.endswith(": y0:")
    assert " ".join(below).split() == reason.split()
    assert max(map(len, below)) <= 100
