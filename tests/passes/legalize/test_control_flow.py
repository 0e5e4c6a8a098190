"""WHILE and IF become straight-line code where a target needs that."""

import numpy as np
import pytest

import circlepass
from circlepass.formats import load
from circlepass.ir import DType, Quantization, Value
from circlepass.passes.legalize.control_flow import inliner
from circlepass.targets import named_target
from tests.passes.legalize.test_unroll_lstm import lstm
from tests.support import (
    SILENT,
    assert_fires,
    assert_same_values,
    assert_stays,
    build,
    ops_of,
    run,
    run_passes,
    tensor,
    weights,
)
from tests.support.models import graph_of
from tests.support.npu import in_vela
from tests.support.parity import random_inputs
from tests.support.runtimes import Refused, run_all

UNROLL, FLATTEN = "unroll_while", "replace_if_with_select"
UNITS = 8


def blank(value):
    return Value(value.dtype, value.shape, quantization=value.quantization)


def loop(op, condition, body, *state):
    """The body's results get the shapes of the state, as the converter declares them."""
    state = [each if isinstance(each, Value) else op.constant(each) for each in state]
    blanks = [*map(blank, state)]
    graphs = {
        "cond_subgraph": graph_of(condition, *blanks),
        "body_subgraph": graph_of(body, *blanks),
    }
    for result, each in zip(graphs["body_subgraph"].outputs, blanks, strict=True):
        result.shape = each.shape
    return op.node("WHILE", state, graphs, blanks).outputs


def below(limit):
    return lambda op, i, *_: op.LESS(i, limit)


def dense(op, x, width=UNITS, seed=0):
    return op.FULLY_CONNECTED(x, weights(width, x.dims[-1], seed=seed) / 3, weights(width))


def counting(condition, step=lambda op, i: op.ADD(i, 1), start=0, batch=2):
    def body(op, i, h):
        return [step(op, i), op.TANH(dense(op, h))]

    return build(lambda op, x: loop(op, condition, body, start, x)[1], (batch, UNITS))


def slices_around(op, items, i, item):
    """How the converter writes one item of a list."""
    sizes = op.CONCATENATION(op.RESHAPE(i, [1]), [-1, -1], axis=0)
    begin = op.CONCATENATION(op.RESHAPE(op.ADD(i, 1), [1]), [0, 0], axis=0)
    head, tail = op.SLICE(items, [0, 0, 0], sizes), op.SLICE(items, begin, [-1, -1, -1])
    return op.CONCATENATION(head, item, tail, axis=0)


def update(op, items, i, item):
    start = op.CONCATENATION(op.RESHAPE(i, [1]), [0, 0], axis=0)
    return op.DYNAMIC_UPDATE_SLICE(items, item, start)


def rnn(op, x, write=slices_around, backwards=False, mask=None, skipped=0):
    steps, batch, _ = x.dims

    def body(op, i, items, h, x, *masks):
        at = op.SUB(steps - 1, i) if backwards else i
        sums = op.ADD(dense(op, op.GATHER(x, at), 2 * UNITS), dense(op, h, 2 * UNITS, seed=1))
        gate, news = op.node("SPLIT", [1, sums], {"num_splits": 2}).outputs
        new = op.ADD(op.MUL(op.LOGISTIC(gate), h), op.TANH(news))
        for each in masks:
            new = op.SELECT_V2(op.GATHER(each, at), new, h)
        items = write(op, items, at, op.RESHAPE(new, [1, batch, UNITS]))
        return [op.ADD(i, 1), items, new, x, *masks]

    state = [skipped, weights(steps, batch, UNITS), np.zeros((batch, UNITS), np.float32), x]
    return loop(op, below(steps), body, *state, *([mask] if mask else []))[1]


def masked(op, x):
    return rnn(op, x, mask=op.GREATER(op.SLICE(x, [0, 0, 0], [*x.dims[:2], 1]), 0))


def both_ways(op, x):
    return op.CONCATENATION(rnn(op, x), rnn(op, x, update, backwards=True), axis=2)


def nested(op, x):
    def inner(op, j, h, i):
        return [op.ADD(j, 1), op.TANH(op.ADD(dense(op, h), op.CAST(j, like=tensor(())))), i]

    def outer(op, i, h):
        return [op.ADD(i, 1), loop(op, lambda op, j, _, i: op.LESS(j, i), inner, 0, h, i)[1]]

    return loop(op, below(4), outer, 0, x)[1]


def branch(op, condition, first, second, *arguments):
    graphs = [graph_of(each, *map(blank, arguments)) for each in (first, second)]
    options = dict(zip(("then_subgraph", "else_subgraph"), graphs, strict=True))
    return op.node("IF", [condition, *arguments], options, [blank(graphs[0].outputs[0])]).output


def guarded_logarithm(op, x):
    """The logarithm gives NaN for a negative element, and an infinity for 0."""
    is_positive = op.GREATER(op.REDUCE_MIN(x, [0, 1]), 0)
    return branch(op, is_positive, lambda op, x: op.LOG(x), lambda op, x: op.TANH(x), x)


def branches_in_a_loop(op, x):
    def body(op, i, h):
        h = branch(op, op.EQUAL(i, 1), lambda op, h: op.NEG(h), dense, h)
        return [op.ADD(i, 1), guarded_logarithm(op, h)]

    return loop(op, below(3), body, 0, x)[1]


def branches_after_layers(op, x):
    """Android's delegate runs most of this, and has to go on doing so."""
    for seed in range(6):
        x = op.TANH(dense(op, x, seed=seed))
    return guarded_logarithm(op, x)


def classifier(op, x):
    """An LSTM and a head. Android's delegate takes the head now, and one step once unrolled."""

    def body(op, i, h, c, x):
        sums = op.ADD(dense(op, op.GATHER(x, i, axis=1), 4 * UNITS), dense(op, h, 4 * UNITS, 1))
        *gates, news = op.node("SPLIT", [1, sums], {"num_splits": 4}).outputs
        admit, forget, show = map(op.LOGISTIC, gates)
        c = op.ADD(op.MUL(forget, c), op.MUL(admit, op.TANH(news)))
        return [op.ADD(i, 1), op.MUL(show, op.TANH(c)), c, x]

    zeros = np.zeros((1, UNITS), np.float32)
    h = loop(op, below(x.dims[1]), body, 0, zeros, zeros, x)[1]
    return op.SOFTMAX(dense(op, op.TANH(dense(op, h))), beta=1.0)


MODELS = {
    "classifier": (classifier, (1, 3, 4)),
    "slices": (rnn, (3, 1, 4)),
    "update": (lambda op, x: rnn(op, x, update), (3, 2, 4)),
    "stacked": (lambda op, x: rnn(op, rnn(op, x)), (2, 2, 4)),
    "both ways": (both_ways, (2, 1, 4)),
    "masked": (masked, (3, 2, 4)),
    "nested": (nested, (2, UNITS)),
    "branches": (branches_in_a_loop, (1, UNITS)),
    "last branches": (branches_after_layers, (1, UNITS)),
}


@pytest.mark.parametrize(
    ("steps", "parts"),
    [
        (3, [below(3)]),
        (4, [lambda op, i, _: op.GREATER_EQUAL(3, i)]),
        (3, [lambda op, i, _: op.NOT_EQUAL(i, 0), lambda op, i: op.SUB(i, 2), 6]),
        (5, [lambda op, i, _: op.LOGICAL_NOT(op.GREATER(i, 20)), lambda op, i: op.MUL(i, 2), 1]),
        (4, [below(1), lambda op, t: op.ADD(t, 0.25), 0.0]),
        (2, [lambda op, i, h: op.LESS(i, op.GATHER(op.SHAPE(h, out_type=DType.INT32), 0))]),
        (0, [below(0)]),
    ],
)
def test_the_steps_are_counted_however_the_condition_is_spelt(steps, parts):
    leaves = {"FULLY_CONNECTED": steps, "TANH": steps} if steps else {"RESHAPE": 1}
    after = assert_fires(counting(*parts), UNROLL, leaves)
    assert len(load(after).graphs) == 1
    assert after.count((weights(UNITS, UNITS) / 3).tobytes()) == bool(steps)


@pytest.mark.parametrize("name", MODELS)
def test_nothing_is_left_that_the_gpu_lacks(name):
    model = load(assert_fires(build(*MODELS[name]), None, target="gpu"))
    assert len(model.graphs) == 1
    assert not [*filter(None, map(named_target("gpu").fault, model.nodes()))]


@pytest.mark.parametrize("write", [slices_around, update])
def test_a_list_is_one_concatenation_and_keeps_the_items_that_no_step_writes(write):
    data = build(lambda op, x: rnn(op, x, write, skipped=2), (5, 2, 4))
    counts = ops_of(assert_fires(data, UNROLL))
    assert counts["CONCATENATION"] == 1
    assert not counts.keys() & {"DYNAMIC_UPDATE_SLICE", "GATHER"}


def test_a_state_may_grow():
    def body(op, i, rows):
        return [op.ADD(i, 1), op.CONCATENATION(rows, op.TANH(rows), axis=0)]

    data = build(lambda op, x: op.NEG(loop(op, below(3), body, 0, x)[1]), (1, 4))
    after = run_passes(data, UNROLL)[0]
    assert "WHILE" not in ops_of(after)
    assert_same_values(data, after)


@pytest.mark.parametrize("batch", [-1, 2])
def test_an_avoided_loop_still_takes_any_batch(batch):
    data = counting(below(2), batch=batch)
    after = circlepass.optimize(data, avoid=["WHILE"], verify=False).data
    assert ops_of(after) == {"FULLY_CONNECTED": 2, "TANH": 2}
    assert_same_values(data, after, [weights(3, UNITS)])


def stateful(op, i, h):
    return [op.ADD(i, 1), op.ADD(h, op.RANDOM_UNIFORM([2, UNITS], like=blank(h)))]


@pytest.mark.parametrize(
    ("data", "because"),
    [
        (lambda: counting(lambda op, _, h: op.LESS(op.SUM(h, [0, 1]), 3)), "is not constant"),
        (lambda: counting(below(51)), "it would take more than"),
        (lambda: counting(below(1), lambda op, i: op.MUL(i, 1)), "it would take more than"),
        (lambda: build(lambda op, x: loop(op, below(2), stateful, 0, x)[1], (2, UNITS)), "state"),
    ],
)
def test_loops_that_stay(data, because, monkeypatch):
    monkeypatch.setattr(inliner, "MAX_UNROLLED_OPERATORS", 100)
    assert_stays(data(), UNROLL, because)


@pytest.mark.parametrize("target", [None, "micro"])
def test_a_loop_stays_where_it_runs_well(target):
    assert ops_of(run_passes(build(*MODELS["update"]), target=target)[0])["WHILE"] == 1


def test_a_loop_stays_if_each_step_would_leave_the_gpu():
    def body(op, i, h):
        return [op.ADD(i, 1), op.MATRIX_SET_DIAG(h, weights(4))]

    data = build(lambda op, x: loop(op, below(9), body, 0, x)[1], (4, 4))
    assert_stays(data, None, "gpu has no MATRIX_SET_DIAG", target="gpu")


def test_the_branch_that_is_not_taken_does_not_leak():
    leaves = dict.fromkeys(["REDUCE_MIN", "GREATER", "RESHAPE", "LOG", "TANH", "SELECT_V2"], 1)
    after = assert_fires(build(guarded_logarithm, (1, 4)), FLATTEN, leaves)
    for x in np.float32([[[-1, 0, 1, 2]], [[1, 2, 3, 4]]]):
        expected = np.log(x) if x.min() > 0 else np.tanh(x)
        np.testing.assert_allclose(run(after, [x])[0], expected, 1e-5)


@pytest.mark.parametrize(
    ("first", "because"),
    [
        (lambda op, x, n: op.GATHER(x, n), "guard a GATHER"),
        (lambda op, x, n: op.ADD(x, op.CAST(op.FLOOR_DIV(7, n), like=tensor((4,)))), "FLOOR_DIV"),
        (lambda op, x, n: op.SLICE(op.TILE(x, [2]), op.SLICE(n, [0], [1]), [4]), "guard a SLICE"),
        (lambda op, x, n: op.TILE(x, [2]), "different shapes"),
        (lambda op, x, n: op.RANDOM_UNIFORM([4], like=blank(x)), "state"),
    ],
)
def test_branches_that_stay(first, because):
    def body(op, flag, x, n):
        return branch(op, flag, first, lambda op, x, _: op.NEG(x), x, n)

    data = build(body, tensor((), DType.BOOL), (4,), tensor((4,), DType.INT32))
    assert_stays(data, FLATTEN, because)
    assert_stays(data, None, SILENT)


def quantized_rnn(op, x):
    """As the converter writes it: the loop hands its state on as floats."""

    def int8(scale, zero_point=0):
        return Value(DType.INT8, None, quantization=Quantization.of(scale, zero_point))

    def layer(op, x, seed):
        numbers = 40 * weights(UNITS, UNITS, seed=seed)
        kernel = op.constant(numbers.clip(-127, 127), DType.INT8, Quantization.of(0.005))
        return op.FULLY_CONNECTED(x, kernel, None, like=int8(0.03, 3))

    def body(op, i, items, h, x):
        step = op.GATHER(op.QUANTIZE(x, like=int8(0.02)), i)
        state = op.QUANTIZE(h, like=int8(0.007, -2))
        sums = op.ADD(layer(op, step, 0), layer(op, state, 1), like=int8(0.04))
        new = op.TANH(sums, like=int8(1 / 128))
        items = op.QUANTIZE(items, like=int8(1 / 128))
        items = slices_around(op, items, i, op.RESHAPE(new, [1, 2, UNITS]))
        return [op.ADD(i, 1), op.DEQUANTIZE(items), op.DEQUANTIZE(new), x]

    zeros = np.zeros(x.dims, np.float32)
    items = loop(op, below(3), body, 0, zeros, zeros[0], op.DEQUANTIZE(x))[1]
    return op.QUANTIZE(items, like=int8(1 / 128))


def test_a_quantized_loop_runs_wholly_on_the_npu():
    data = build(quantized_rnn, tensor((3, 2, UNITS), DType.INT8, 0.02))
    assert not in_vela(assert_fires(data, None, target="ethos-u55"))[0]


@pytest.mark.sweep
def test_the_gpu_runs_them_whole_and_right():
    def together(op, *inputs):
        return [body(op, x) for (body, _), x in zip(MODELS.values(), inputs, strict=True)]

    models = [build(together, *(shape for _, shape in MODELS.values())), lstm()]
    options = {"target": "gpu", "also": ["unroll_unidirseqlstm"], "verify": False}
    jobs = [(circlepass.optimize(each, **options).data, random_inputs(each)) for each in models]
    for data, (_, inputs), found in zip(models, jobs, run_all("gpu", jobs), strict=True):
        assert "will run on the CPU" not in found.log
        for ours, expected in zip(found, run(data, inputs), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-4)


def wider_than_its_body(op, x):
    def body(op, i, h):
        return [op.ADD(i, 1), op.TANH(dense(op, h))]

    result = loop(op, below(2), body, 0, tensor((-1, UNITS)))[1]
    result.producer.inputs[1], result.shape = x, x.shape
    return result


def test_tflite_micro_gets_changing_sizes_wrong_until_the_loop_is_unrolled():
    models = [build(rnn, (12, 1, 4)), build(wider_than_its_body, (2, UNITS))]
    both = [each for data in models for each in (data, run_passes(data, target="micro")[0])]
    found = run_all("micro", [(each, random_inputs(each)) for each in both])
    for data, old, new in zip(models, found[::2], found[1::2], strict=True):
        (expected,) = run(data, random_inputs(data))
        assert isinstance(old, Refused) or np.abs(old[0] - expected).max() > 0.1
        np.testing.assert_allclose(new[0], expected, atol=1e-4)
