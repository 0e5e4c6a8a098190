"""For micro, a rewrite may raise the arena only if the model needs it, or the user named it."""

import numpy as np

import circlepass
from circlepass.formats import load
from circlepass.ops import Builder
from circlepass.targets.micro.arena import arena_of
from circlepass.targets.micro.growth import arena_growth
from tests.support import SHARED, build, needs_shared, ops_of, run, run_passes, weights
from tests.support.arena import outputs_within


def enough(data):
    return arena_of(load(data)).enough


def growth(data, place, lowering):
    """Of putting `lowering(op, x)` in the place of one operator."""
    model, op = load(data), Builder()
    old = model.main.nodes[place]
    new = lowering(op, old.inputs[0])
    return arena_growth(model, [old], op.nodes, {old.output: new})


def test_a_longer_chain_costs_its_records_and_at_the_peak_its_tensors_too():
    def chain(op, x):
        return op.NEG(op.NEG(op.NEG(x)))

    def branches(op, x):
        return op.MAXIMUM(op.NEG(x), op.NEG(op.NEG(x)))

    data = build(lambda op, x: op.NEG(op.SLICE(op.NEG(x), [0], [16])), (4096,))
    record = 64 + 24
    assert growth(data, 0, lambda op, x: op.SIN(x)) == 0
    assert growth(data, 0, chain) == 2 * record
    assert growth(data, 0, branches) == 3 * record + 4 * 4096
    assert growth(data, 2, branches) == 3 * record


def test_a_dynamic_batch_counts_with_the_size_that_it_will_have():
    def spread(op, x):
        blocks, none = [2, 2], np.zeros((2, 2), np.int32)
        x = op.SPACE_TO_BATCH_ND(x, blocks, none)
        return op.BATCH_TO_SPACE_ND(op.MAXIMUM(op.NEG(x), x), blocks, none)

    data = build(lambda op, x: op.NEG(x), (-1, 32, 32, 4))
    assert 4 * 4096 < growth(data, 0, spread) < 4 * 4096 + 1000


def test_a_needed_lowering_may_raise_it():
    data = build(lambda op, x: op.GELU(x), (64, 64))
    after = run_passes(data, None, "micro")[0]
    assert "GELU" not in ops_of(after) and enough(after) > enough(data)


def narrowing(op, x):
    """Without its RELU, the greedy planner leaves a gap that nothing fills."""
    x = op.RELU(op.FULLY_CONNECTED(x, weights(128, 192), None))
    return op.FULLY_CONNECTED(op.FULLY_CONNECTED(x, weights(64, 128), None), weights(256, 64), None)


def test_where_the_greedy_planner_does_worse_a_plan_is_made_or_else_no_rewrite():
    data = build(narrowing, (16, 192))
    assert enough(run_passes(data, None, "micro")[0]) > enough(data)
    for options in ({}, {"max_size": "least"}):
        result = circlepass.optimize(data, target="micro", verify=False, **options)
        assert "RELU" not in ops_of(result.data) and enough(result.data) < enough(data)
    result = circlepass.optimize(data, target="micro", verify=False, skip=["plan_memory"])
    assert result.data == data and "the result would need more arena" in repr(result.report)


@needs_shared
def test_weights_behind_the_flatbuffer_move_to_where_micro_finds_them():
    data = (SHARED / "models/reports/R26-offset-buffer.tflite").read_bytes()
    after = run_passes(data, None, "micro")[0]
    [found] = outputs_within(after, enough(after))
    ones = [np.ones(value.shape, np.float32) for value in load(data).main.inputs]
    np.testing.assert_allclose(np.frombuffer(found, np.float32), run(data, ones)[0].ravel(), 1e-5)
