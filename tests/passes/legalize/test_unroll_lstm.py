import numpy as np
import pytest

import circlepass
from circlepass.ir import Activation, DType, Quantization, Value
from circlepass.passes.legalize import unroll_lstm
from tests.support import assert_fires, assert_stays, build, ops_of, tensor, weights

LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
UNITS, FEATURES = 5, 4


def lstm(*features, batch=2, steps=3, store=lambda op, numbers: numbers, **options):
    size = 3 if "projection" in features else UNITS
    outer = (steps, batch) if options.get("time_major") else (batch, steps)

    def body(op, x):
        def gates(*shape, seed, count=4, present=True):
            wanted = [present and (n > 0 or "cifg" not in features) for n in range(count)]
            made = [weights(*shape, seed=4 * seed + n) for n in range(count)]
            return [store(op, w) if keep else None for w, keep in zip(made, wanted, strict=True)]

        states = [Value(DType.FLOAT32, (batch, n), is_variable=True) for n in (size, UNITS)]
        inputs = [
            x,
            *gates(UNITS, FEATURES, seed=0),
            *gates(UNITS, size, seed=1),
            *gates(UNITS, seed=2, count=3, present="peephole" in features),
            *gates(UNITS, seed=3),
            *([weights(size, UNITS), weights(size)] if "projection" in features else [None] * 2),
            *states,
            *gates(UNITS, seed=4, present="norm" in features),
        ]
        given = {"fused_activation_function": Activation.TANH} | options
        result = op.call(LSTM, *inputs, like=tensor([*outer, size]), **given)
        return [result, op.NEG(states[1])] if "state is read" in features else result

    return build(body, (*outer, FEATURES))


CELLS = {
    "plain": lambda: lstm(),
    "one step": lambda: lstm(steps=1),
    "one sequence": lambda: lstm(batch=1, steps=9, cell_clip=10.0),
    "time major": lambda: lstm(time_major=True),
    "cell clip": lambda: lstm(cell_clip=0.3),
    "cifg": lambda: lstm("cifg"),
    "peephole": lambda: lstm("peephole"),
    "projection": lambda: lstm("projection", proj_clip=0.5),
    "projection clip alone": lambda: lstm(proj_clip=0.1),
    "norm": lambda: lstm("norm"),
    "all": lambda: lstm("cifg", "peephole", "projection", "norm", time_major=True, cell_clip=0.7),
    "relu": lambda: lstm(fused_activation_function=Activation.RELU),
    "relu6": lambda: lstm(fused_activation_function=Activation.RELU6),
    "float16": lambda: lstm(store=lambda op, numbers: op.DEQUANTIZE(numbers.astype(np.float16))),
}


@pytest.mark.parametrize("cell", CELLS)
def test_the_first_run_is_the_same(cell):
    assert LSTM not in ops_of(assert_fires(CELLS[cell](), "unroll_unidirseqlstm"))


@pytest.mark.parametrize("batch", [1, 2])
def test_it_works_in_the_same_command_as_the_gpu_target(batch):
    options = {"target": "gpu", "also": ["unroll_unidirseqlstm"], "verify": False}
    report = circlepass.optimize(lstm(batch=batch, cell_clip=10.0), **options).report
    assert report.after.runs == "yes"


def test_the_steps_share_their_weights():
    short, long = (assert_fires(lstm(steps=n), "unroll_unidirseqlstm") for n in (2, 9))
    row = weights(UNITS, UNITS, seed=4).tobytes()
    assert short.count(row) == long.count(row) == 1


def test_verification_checks_the_first_run(monkeypatch):
    notes = circlepass.optimize(lstm(), "unroll_unidirseqlstm").report.verification.notes
    assert any("agrees only from a fresh state" in each for each in notes)
    monkeypatch.setattr(unroll_lstm, "_BIASES", range(15, 11, -1))
    with pytest.raises(circlepass.MismatchError, match="unroll_unidirseqlstm"):
        circlepass.optimize(lstm(), "unroll_unidirseqlstm")


def hybrid(op, numbers):
    return op.constant(numbers, DType.INT8, Quantization.of(1)) if numbers.ndim == 2 else numbers


@pytest.mark.parametrize(
    ("data", "because"),
    [
        (lambda: lstm("state is read"), "not the cell's alone"),
        (lambda: lstm(steps=-1), "fixed number of steps"),
        (lambda: lstm(store=hybrid), "quantized"),
        (lambda: lstm(store=lambda op, numbers: op.NEG(numbers)), "not float constants"),
        (lambda: lstm(diagonal_recurrent_tensors=True), "diagonal"),
        (lambda: lstm(fused_activation_function=Activation.NONE), "activation"),
    ],
)
def test_cells_that_stay(data, because):
    assert_stays(data(), "unroll_unidirseqlstm", because)
