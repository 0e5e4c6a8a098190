"""The legalizer, tried on targets that are made up for it."""

from dataclasses import replace

import numpy as np
import pytest

import circlepass
from circlepass.ir import DType
from circlepass.patterns import ops
from circlepass.pipeline import Job, run_job
from circlepass.rewrite import Lowering, Pass
from circlepass.targets import named_target
from circlepass.targets.cost_model import CostModel
from circlepass.targets.tables import Faults, Slowdowns, Types
from circlepass.targets.target import Target
from tests.support import assert_fires, build, ops_of, tensor, weights
from tests.support.runtimes import run_in

SHAPE = (2, 8)
GELU = build(lambda op, x: op.GELU(x), SHAPE)
SOFTMAX = build(lambda op, x: op.SOFTMAX(x, beta=1.0), SHAPE)


def toy(operators=None, slow="", **traits):
    traits["cost"] = CostModel(slowdowns=Slowdowns(slow))
    if operators is None:
        return Target("toy", missing=(), **traits)
    return Target("toy", Types(f"{operators}: float32"), **traits)


def optimized(data, target, **job):
    packed, report = run_job(data, Job(target=target, **job))
    return ops_of(packed.to_bytes()), report


def test_a_chain_is_one_rewrite_and_each_step_is_reported():
    left, report = optimized(GELU, toy("ADD MUL TANH"))
    assert left.keys() == {"ADD", "MUL", "TANH"}
    steps = [(each.pass_name, each.rule) for each in report.rewrites]
    assert steps[:2] == [("decompose_gelu", "GeluByErf"), ("decompose_erf", "Erf")]
    assert [[place.number for place in each.places] for each in report.rewrites[:2]] == [[1], [1]]
    assert (report.verification.status, report.notes) == ("verified", [])


def test_a_chain_with_a_skipped_step_is_not_begun():
    left, report = optimized(GELU, toy("ADD MUL TANH"), skip=["decompose_erf"])
    assert left == {"GELU": 1}
    assert "decompose_erf" not in report.passes
    assert report.notes == ["toy has no GELU (1 operator left: toy has no Erf)."]


@pytest.mark.parametrize(("costs", "gate"), [("", "LOGISTIC"), ("LOGISTIC: float32 -> 9", "TANH")])
def test_the_cheapest_chain_wins(costs, gate):
    target = toy("ADD LOGISTIC MUL TANH", slow=costs)
    assert optimized(GELU, target, verify=False)[0].keys() == {"ADD", "MUL", gate}


@pytest.mark.parametrize(("cost", "stays"), [(6, True), (7, False)])
def test_an_operator_that_runs_goes_only_for_a_cheaper_form(cost, stays):
    left, report = optimized(SOFTMAX, toy(slow=f"SOFTMAX: float32 -> {cost}"), verify=False)
    assert ("SOFTMAX" in left) == stays
    assert not report.notes


def test_a_faster_form_may_pass_through_an_unsupported_one_but_not_end_in_it():
    target = toy("ADD GELU MUL TANH", slow="GELU: float32 -> 99")
    assert optimized(GELU, target)[0].keys() == {"ADD", "MUL", "TANH"}
    assert optimized(GELU, target, skip=["decompose_erf"])[0] == {"GELU": 1}


def test_what_the_target_gets_wrong_is_decomposed():
    left, report = optimized(SOFTMAX, toy(miscompiles=Faults("SOFTMAX: rank=2 -> at rank 2")))
    assert "SOFTMAX" not in left
    assert not report.notes


def test_one_miscompile_is_not_traded_for_the_same():
    left, report = optimized(SOFTMAX, toy(miscompiles=Faults("EXP SOFTMAX: rank>1 -> on rows")))
    assert left == {"SOFTMAX": 1}
    assert report.notes == ["toy may miscompute SOFTMAX on rows (1 operator left)."]


def test_the_notes_tell_of_a_refused_type_and_of_why_an_operator_stays():
    codes = tensor(SHAPE, DType.INT16, 0.001)
    data = build(lambda op, x: op.GELU(op.SQRT(op.SQRT(x, like=x), like=x), like=x), codes)
    skipped = ["decompose_into_floats", "fuse_integer_functions"]
    assert circlepass.optimize(data, target="micro", skip=skipped).report.notes == [
        "micro cannot run SQRT on int16 (2 operators left).",
        "micro has no GELU (1 operator left: no simpler operators give GELU's results on int16).",
    ]


class SquareAsPower(Lowering):
    def pattern(self, x):
        return ops.SQUARE(x)

    def replacement(self, op, x):
        return op.POW(x, 2)


class PowerAsSquare(Lowering):
    def pattern(self, x):
        return ops.POW(x, 2)

    def replacement(self, op, x):
        return op.SQUARE(x)


@pytest.mark.parametrize(("has", "leaves"), [("MUL", "MUL"), ("POW", "POW"), ("ADD", "SQUARE")])
def test_new_decompositions_need_no_list_and_may_form_a_circle(has, leaves):
    data = build(lambda op, x: op.SQUARE(x), SHAPE)
    own = [Pass.of(SquareAsPower), Pass.of(PowerAsSquare)]
    assert optimized(data, toy(has), plugins=own, verify=False)[0] == {leaves: 1}


def test_a_refused_operator_goes_although_it_reads_a_graph_output():
    data = build(lambda op, x: (y := op.TANH(x), op.HARD_SWISH(y)), SHAPE, format="circle")
    assert "HARD_SWISH" not in ops_of(assert_fires(data, None))


def test_a_refused_layer_with_computed_weights_runs_as_a_product():
    data = build(lambda op, x, w: op.FULLY_CONNECTED(x, w), (1, 4), (5, 4), format="circle")
    after = assert_fires(data, None, {"BATCH_MATMUL": 1})
    x, w = weights(1, 4), weights(5, 4)
    np.testing.assert_allclose(run_in("onert", after, [x, w])[0], x @ w.T, atol=1e-5)


def test_costs_are_those_at_the_declared_sizes():
    data = build(lambda op, x, w: op.FULLY_CONNECTED(x, w, None), (32, 4), (5, 4))
    litert = named_target("litert")
    assert optimized(data, litert, verify=False)[0] == {"BATCH_MATMUL": 1}
    assert optimized(data, replace(litert, cost=CostModel()))[0] == {"FULLY_CONNECTED": 1}
